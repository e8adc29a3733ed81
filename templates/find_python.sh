has="import importlib.util as u, sys; sys.exit(not u.find_spec('$1'))"
if python3 -c "$has" 2>/dev/null || ! command -v python >/dev/null; then exec python3 -c "$2"; fi
exec python -c "$2"
