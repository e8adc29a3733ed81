"""Images that pass through the engine."""

from tests.support.images import docker
from warmcontainer.engine.temporary_images import Borrower
from warmcontainer.prepare.setup import Setup


def test_an_inner_block_removes_only_what_it_borrowed_first(image, new_tag):
    setup, outer, inner = Setup.load().open(), new_tag(), new_tag()
    borrower = Borrower(setup.engine, setup.store, "team/caches", wait_s=0)
    with borrower.borrowing() as borrow:
        borrow(outer)
        docker("tag", image, outer)
        with borrower.borrowing() as borrow_inside:
            for reference in (outer, inner, image):
                borrow_inside(reference)
            docker("tag", image, inner)
        assert setup.engine.image(outer) and not setup.engine.image(inner)
    assert setup.engine.image(image) and not setup.engine.image(outer)
