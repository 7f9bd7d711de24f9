"""Turns images into the files of a prefix cache and back. Everything here blocks.

Each page and snapshot is a file, named by a hash of all the tokens up to its end. So prompts that
start alike share files, and a prompt's own tokens say which files to look for. A page is also
stored under each checkpoint that falls within it, for the prompts that part from it there.
"""

import hashlib

from moe_sdk._base.validate import TokenArray
from moe_sdk._native.image import Image, Outline, Piece, PieceKind, piece_bytes, window_pages_at
from moe_sdk._planner.placement import Footprint
from moe_sdk._prefix_cache.folder import Folder

# It is part of every name, so files of another version are never read, and go as they age.
_FORMAT = "moe-sdk-prefixes 1"


class _Names:
    def __init__(self, key: str, tokens: TokenArray, page_tokens: int) -> None:
        self._tokens, self._page_tokens = tokens, page_tokens
        self._after_pages = [hashlib.sha256(f"{_FORMAT} {key}".encode()).digest()]

    def _digest(self, page: int, end: int) -> bytes:
        tokens = self._tokens[page * self._page_tokens : end]
        return hashlib.sha256(self._after_pages[page] + tokens.tobytes()).digest()

    def of(self, kind: str, end: int) -> str:
        page = end // self._page_tokens
        for done in range(len(self._after_pages) - 1, page):
            self._after_pages.append(self._digest(done, (done + 1) * self._page_tokens))
        return f"{end}-{self._digest(page, end).hex()}.{kind}"


class Prefixes:
    def __init__(self, folder: Folder, key: str, footprint: Footprint) -> None:
        """`key` stands for everything but the tokens that the bytes of state depend on."""
        self.folder = folder
        self._key = key
        self._footprint = footprint

    def _names(self, tokens: TokenArray) -> _Names:
        return _Names(self._key, tokens, self._footprint.page_tokens)

    def _pieces(self, image: Image) -> list[Piece]:
        return Outline.of(image.outline).pieces(self._footprint, image.size_bytes)

    def find(self, tokens: TokenArray, known: int, least: int, mark: int) -> Outline | None:
        """The longest prefix of at least `least` tokens that a sequence could go on from.

        The whole pages within `known` tokens are at hand. A checkpoint at `mark` is wanted too.
        """
        names, footprint = self._names(tokens), self._footprint
        page_tokens = footprint.page_tokens

        def holds(kind: PieceKind, end: int) -> bool:
            size_bytes = piece_bytes(kind, footprint)
            return not size_bytes or self.folder.holds(names.of(kind, end), size_bytes)

        def is_checkpoint(length: int, whole_length: int) -> bool:
            pages = reversed(window_pages_at(length, footprint))
            ends = (min((page + 1) * page_tokens, whole_length) for page in pages)
            return holds("snapshot", length) and all(holds("window", end) for end in ends)

        paged = known - known % page_tokens
        while paged + page_tokens <= len(tokens) and holds("page", paged + page_tokens):
            paged += page_tokens
        for length in range(min(paged + page_tokens - 1, len(tokens)), least - 1, -1):
            if is_checkpoint(length, length) and (
                not length % page_tokens or holds("page", length)
            ):
                break
        else:
            return None
        step = footprint.checkpoint_tokens or length
        earlier = {at for at in (mark, *range(step, length, step)) if 0 < at < length}
        checkpoints = [*sorted(at for at in earlier if is_checkpoint(at, length)), length]
        windows = {page for at in checkpoints for page in window_pages_at(at, footprint)}
        return Outline(
            length=length,
            marks=(mark,),
            snapshots=tuple(checkpoints) if footprint.snapshot_bytes else (),
            window_pages=tuple(sorted(windows)),
        )

    def read(self, tokens: TokenArray, image: Image) -> bool:
        """Fills the image. False if a piece has gone or is damaged."""
        names = self._names(tokens)
        pieces = {names.of(each.kind, each.end): each for each in self._pieces(image)}
        self.folder.touch(pieces)

        def read_piece(name: str, piece: Piece) -> bool:
            return piece.offset < 0 or self.folder.read(
                name, piece.size_bytes, lambda at, part: image.write(piece.offset + at, part)
            )

        # All are read, so that every damaged one is deleted now.
        return sum(read_piece(name, piece) for name, piece in pieces.items()) == len(pieces)

    def write(self, tokens: TokenArray, image: Image) -> None:
        """Raises OSError."""
        names = self._names(tokens)
        checkpoints = {*image.report.checkpoints.others, *Outline.of(image.outline).snapshots}
        page_tokens, found = self._footprint.page_tokens, []
        for piece in self._pieces(image):
            found.append((piece.end, piece))
            if piece.kind != "snapshot":
                first = (piece.end - 1) // page_tokens * page_tokens
                found += [
                    (at, piece) for at in checkpoints.intersection(range(first + 1, piece.end))
                ]
        found.sort(key=lambda each: each[0])
        pieces = {names.of(piece.kind, end): piece for end, piece in found}
        self.folder.write(
            {name: piece.size_bytes for name, piece in pieces.items()},
            lambda name, at, part: image.read(pieces[name].offset + at, part),
        )
