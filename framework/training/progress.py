"""The progress bar of ``fit`` and ``sample``."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tqdm import tqdm as Bar


def progress_bar(total: int, unit: str, is_shown: bool, initial: int = 0) -> "Bar":
    """A tqdm bar. A hidden one avoids ``tqdm.auto``, whose import warns in a notebook that has no widgets."""
    if is_shown:
        from tqdm.auto import tqdm
    else:
        from tqdm import tqdm
    return tqdm(total=total, initial=initial, unit=unit, disable=not is_shown)
