"""Lists the files of a data set once, and resolves the image names in its labels."""

from collections import defaultdict
from os.path import commonprefix, isfile
from pathlib import Path, PurePosixPath

from ...io.image.image_io import IMAGE_FORMATS
from ...utils.errors import PhysMambaError
from ...utils.files import list_visible_files
from ...utils.text import read_lines
from ..pairs import get_pair_key
from ..split_names import infer_label_split, parse_split_name


class FileIndex:
    """The `files` below `root`, and the `image_paths` among them."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = list_visible_files(root)
        self.image_paths = self.filter_by_extension(*IMAGE_FORMATS)
        self._images_by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in self.image_paths:
            self._images_by_stem[path.stem].append(path)
        # Where splits reuse file names, as DUO's do, one split's image must not be used for another's.
        repeated = (path for paths in self._images_by_stem.values() if len(paths) > 1 for path in paths)
        self._splits_reusing_names = {infer_label_split(path, root) for path in repeated} - {None}

    def filter_by_extension(self, *suffixes: str) -> list[Path]:
        """Return the files whose extension is one of the lower-case `suffixes`."""
        return [path for path in self.files if path.suffix.lower() in suffixes]

    def find_split_lists(self) -> dict[str | None, Path]:
        """Find files such as train.txt or Validation.txt, which list a split's images. Those in Main/ take priority."""
        list_paths = [
            path
            for path in self.filter_by_extension(".txt")
            if parse_split_name(path.stem) and path.stem not in self._images_by_stem
        ]
        list_paths.sort(key=lambda path: (path.parent.name.lower() == "main", -len(path.parts)))
        return {parse_split_name(path.stem): path for path in list_paths}

    def read_image_list(self, list_path: Path, split: str | None) -> list[Path]:
        """Return the images that the text file `list_path` names. They may be outside `root`."""
        lines = (line.replace("\\", "/") for line in read_lines(list_path) if line and line[0] != "#")
        candidates = ((list_path.parent / line, line) for line in lines)
        return list(
            dict.fromkeys(
                path if isfile(path) else self.resolve_image(line, list_path, split) for path, line in candidates
            )
        )

    def resolve_image(self, name: str, label_file: Path, split: str | None) -> Path:
        """Find the image that `label_file` calls `name`, which may be a path on another computer."""
        written_path = PurePosixPath(name.strip().replace("\\", "/"))
        candidates = self._images_by_stem.get(get_pair_key(written_path.name), [])
        if split in self._splits_reusing_names:
            candidates = [path for path in candidates if infer_label_split(path, self.root) in (split, None)]
        if not candidates:
            raise PhysMambaError(f"{label_file}: its image {written_path.name!r} is missing from {self.root}")
        if len(candidates) == 1:
            return candidates[0]

        def rank_candidate(path: Path) -> tuple[int, ...]:
            common_suffix = commonprefix([path.parent.parts[::-1], written_path.parent.parts[::-1]])
            common_prefix = commonprefix([path.parts, label_file.parts])
            return (
                infer_label_split(path, self.root) == split,
                len(common_suffix),
                len(common_prefix),
                path.name == written_path.name,
            )

        best, second = sorted(candidates, key=rank_candidate, reverse=True)[:2]
        if rank_candidate(best) == rank_candidate(second):
            raise PhysMambaError(f"{label_file}: its image {name!r} could be {best} or {second}")
        return best
