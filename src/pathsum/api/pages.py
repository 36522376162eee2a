"""An explanation that carries the interactive page."""

from pathsum.draw.page import page, page_data
from pathsum.errors import PathsumError, check_count
from pathsum.paths.sets import PathSet
from pathsum.questions.largest import Explanation
from pathsum.questions.view import MOST_RIBBONS, View


def with_page(paths: PathSet, top: int) -> Explanation:
    check_count("top", top, MOST_RIBBONS)
    if paths.run.codes:
        raise PathsumError(
            "The page follows paths from the tokens, not from a dictionary. Leave out `dictionary=`."
        )
    view = View(paths, top)
    view.explained._page = page(page_data(view))
    return view.explained
