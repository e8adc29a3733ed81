"""`doctor --json`. Scripts rely on it: fields may be added, but not removed or changed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from warmcontainer.cuda.architectures import format_architecture
from warmcontainer.cuda.compatibility import Counts, Judgement, built_for, worst
from warmcontainer.doctor.diagnosis import Diagnosis, Subject
from warmcontainer.doctor.findings import Finding

if TYPE_CHECKING:
    from warmcontainer.doctor.findings_host import Host
    from warmcontainer.doctor.logs import LogReport

Json = dict[str, Any]


def code(reports: Sequence[tuple[Diagnosis, Sequence[Finding]]]) -> Json:
    """Return the report on an image or a path."""
    verdict = worst(diagnosis.verdict for diagnosis, _ in reports)
    document = {"verdict": verdict, **_subject(reports[0][0].subject)}
    each = [_architecture(*report) for report in reports]
    return document | (each[0] if len(each) == 1 else {"architectures": each})


def holdings(subject: Subject, findings: Sequence[Finding]) -> Json:
    """Return the report on an image or a path, with no GPU to judge it for."""
    libraries = [{"path": x.path, "built_for": built_for(x)} for x in subject.inventory.libraries]
    return {
        "verdict": None,
        **_subject(subject),
        "libraries": libraries,
        "findings": _findings(findings),
    }


def _subject(subject: Subject) -> Json:
    inventory = subject.inventory
    return {
        subject.kind: subject.name,
        **({"image_id": subject.image_id} if subject.image_id else {}),
        "frameworks": {name: version or None for name, version in inventory.frameworks.items()},
        "cuda": inventory.cuda_version or None,
        "cudnn": inventory.cudnn_version or None,
        "unreadable": [{"path": path, "reason": reason} for path, reason in inventory.unreadable],
    }


def log(path: str, report: "LogReport") -> Json:
    """Return the report on a log."""
    stalls = [
        {
            "seconds": stall.seconds,
            "cause": stall.cause and stall.cause.code,
            "cache_helps": stall.cause and stall.cause.cache_helps,
            "before": [{"line": number, "text": text} for number, text in stall.before],
            "after": [{"line": number, "text": text} for number, text in stall.after],
        }
        for stall in report.stalls
    ]
    return {
        "log": path,
        "lines": report.lines,
        "timed_lines": report.timed_lines,
        "stalls": stalls,
        "findings": _findings(report.findings),
    }


def host(facts: "Host", findings: Sequence[Finding]) -> Json:
    """Return the report on this host."""
    engine, store = facts.engine, facts.store
    gpus = [
        {"name": gpu.name, "arch": format_architecture(gpu.arch), "persistence": gpu.persistence}
        for gpu in facts.machine.gpus
    ]
    return {
        "engine": {"url": engine.url, "state": engine.state, "version": engine.version or None},
        "toolkit": bool(facts.toolkit),
        "driver": facts.machine.driver or None,
        "gpus": gpus,
        "snapshots_need": list(facts.lacks_for_snapshots),
        "store": {
            "path": store.path or None,
            "usable": store.error is None,
            "filesystem": store.filesystem or None,
            "free_bytes": store.free_bytes,
        },
        "findings": _findings(findings),
    }


def _architecture(diagnosis: Diagnosis, findings: Sequence[Finding]) -> Json:
    """Return the part of a report that is about one GPU architecture."""
    estimate = diagnosis.estimate
    return {
        "arch": format_architecture(diagnosis.target.arch),
        "verdict": diagnosis.verdict,
        "estimate": {
            "ptx_bytes": estimate.ptx_bytes,
            "core_seconds": round(estimate.core_seconds, 1),
            "cache_bytes": estimate.cache_bytes,
        },
        "findings": _findings(findings),
        "libraries": [
            *(_library(diagnosis, judgement, True) for judgement in diagnosis.counted),
            *(
                _library(diagnosis, judgement, False)
                for judgement in diagnosis.others + diagnosis.passed_over
            ),
        ],
    }


def _library(diagnosis: Diagnosis, judgement: Judgement, in_verdict: bool) -> Json:
    return {
        "path": judgement.library.path,
        "verdict": diagnosis.verdict_of(judgement),
        "in_verdict": in_verdict,
        **_counts(judgement.modules),
        "relocatable": _counts(judgement.relocatable),
    }


def _counts(counts: Counts) -> Json:
    modules = {"native": counts.native, "jit": counts.jit, "unusable": counts.unusable}
    return {"ptx_bytes": counts.ptx_bytes, "modules": modules}


def _findings(findings: Sequence[Finding]) -> list[Json]:
    return [
        {
            "code": finding.code,
            "severity": finding.severity,
            "summary": finding.summary,
            "evidence": list(finding.evidence),
            "fix": finding.fix,
            "cache_helps": finding.cache_helps,
        }
        for finding in findings
    ]
