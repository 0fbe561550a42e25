"""The private part of ppe's writers that a writer of one's own needs."""

from ppx_hooks._support.internals.ppe_core import writing


def run_cleanup_hooks(writer: writing.Writer) -> None:
    """Delete the files that ``snapshot(n_retains=...)`` no longer wants.

    The only public method that does so is ``Writer.save``, which also renames files into place.
    """
    writer._post_save()
