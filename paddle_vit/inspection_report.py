"""The result of `inspect`, and its text, JSON and HTML representations."""

import dataclasses
import html
from collections.abc import Sequence
from typing import Any, NamedTuple

from paddle_vit.data.frames import format_frame

_MAX_NAMES_PER_GROUP = 4

type Section = tuple[str, list[str]]  # a heading and its lines


class ImageEntry(NamedTuple):
    """One image of a dataset: its name, its split's name and its class name."""

    name: str
    split: str
    label: str

    def to_dict(self) -> dict[str, Any]:
        """Return the entry as `inspect --json` prints it."""
        return {"name": self.name, "split": self.split, "label": self.label}


class LabelIssue(NamedTuple):
    """An image that may be mislabeled."""

    name: str
    split: str
    label: str
    likelier: str  # the class with the highest logit, other than `label`
    margin: float  # that logit minus the label's; positive if the model disagrees with the label

    def to_dict(self) -> dict[str, Any]:
        """Return the issue as `inspect --json` prints it."""
        entry = ImageEntry(self.name, self.split, self.label)
        return entry.to_dict() | {"likelier": self.likelier, "margin": self.margin}


@dataclasses.dataclass(frozen=True, repr=False)
class Inspection:
    """The report that `inspect` returns. Its lists are complete; `describe` truncates them."""

    name: str
    summary: str
    counts: dict[str, dict[str, int]]  # counts[split name][class name]
    sizes: list[tuple[tuple[int, int], int]]  # ((width, height), image count), most common first
    skipped: list[tuple[str, str]]  # (name, reason)
    unreadable: list[tuple[str, str]]  # (name, error message, which includes the name)
    multi_frame: list[tuple[str, int]]  # (name, frame count); only the first frame is used
    copies: list[list[ImageEntry]]  # groups of duplicates, with identical pixels
    near_copies: list[list[ImageEntry]]  # groups of near-duplicates
    suspects: list[LabelIssue] = dataclasses.field(default_factory=list)  # by descending margin
    labels_unchecked: str | None = None  # the reason, if the label check did not run

    def to_dict(self) -> dict[str, Any]:
        """Return the complete report as `inspect --json` prints it."""
        return {
            "name": self.name,
            "splits": {split: sum(counts.values()) for split, counts in self.counts.items()},
            "counts": self.counts,
            "sizes": [{"width": w, "height": h, "images": count} for (w, h), count in self.sizes],
            "skipped": [{"name": name, "reason": reason} for name, reason in self.skipped],
            "unreadable": [{"name": name, "reason": reason} for name, reason in self.unreadable],
            "multi_frame": [{"name": name, "frame_count": n} for name, n in self.multi_frame],
            "copies": [[entry.to_dict() for entry in group] for group in self.copies],
            "near_copies": [[entry.to_dict() for entry in group] for group in self.near_copies],
            "suspects": [issue.to_dict() for issue in self.suspects],
            "labels_unchecked": self.labels_unchecked,
        }

    def describe(self, top: int = 10) -> str:
        """Return the report as text.

        Args:
            top: Maximum number of lines per section.
        """
        output = [self.summary]
        for heading, lines in self._format_sections():
            output += [heading, *(f"  {line}" for line in lines[:top])]
            if len(lines) > top:
                output.append(f"  and {len(lines) - top:,} more")
        return "\n".join(output)

    def __repr__(self) -> str:
        return self.describe()

    def _repr_html_(self) -> str:
        parts = [f"<p><b>{html.escape(self.summary)}</b></p>"]
        for heading, lines in self._format_sections():
            title, body = html.escape(heading), html.escape("\n".join(lines[:1000]))
            state = " open" if len(lines) <= 20 else ""
            details = f"<details{state}><summary>{title}</summary><pre>{body}</pre></details>"
            parts.append(details if lines else f"<div>{title}</div>")
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def _format_sections(self) -> list[Section]:
        frames = [f"{name}: {format_frame(count)} is used" for name, count in self.multi_frame]
        return [
            self._format_class_counts(),
            self._format_sizes(),
            _format_list("skipped", [f"{name}: {reason}" for name, reason in self.skipped]),
            _format_list("unreadable", [message for _, message in self.unreadable]),
            *([_format_list("files with several frames", frames)] if frames else []),
            _format_duplicates("duplicates", self.copies),
            _format_duplicates("near-duplicates", self.near_copies),
            self._format_label_issues(),
        ]

    def _format_class_counts(self) -> Section:
        splits = self.counts.values()
        classes = sorted(next(iter(splits)), key=lambda name: sum(split[name] for split in splits))
        lines = [
            " + ".join(f"{split[name]:5,}" for split in splits) + f"  {name}" for name in classes
        ]
        return f"images per class ({' + '.join(self.counts)}), rarest first", lines

    def _format_sizes(self) -> Section:
        if len(self.sizes) < 2:
            return "size: " + "".join(f"{w}x{h}" for (w, h), _ in self.sizes), []
        by_area = sorted((w * h, f"{w}x{h}") for (w, h), _ in self.sizes)
        (width, height), image_count = self.sizes[0]
        size_range = f"{len(self.sizes):,} sizes, from {by_area[0][1]} to {by_area[-1][1]}"
        return f"{size_range}; the most common is {width}x{height} ({image_count:,} images)", []

    def _format_label_issues(self) -> Section:
        if self.labels_unchecked:
            return f"labels were not checked: {self.labels_unchecked}", []
        lines = [
            f"{issue.name}: labeled {issue.label}, predicted {issue.likelier}"
            for issue in self.suspects
            if issue.margin > 0
        ]
        image_count = sum(count for _, count in self.sizes)
        return f"label issues: {len(lines):,} of {image_count:,}", lines


def _format_list(title: str, lines: list[str]) -> Section:
    return f"{title}: {len(lines):,}" if lines else f"{title}: none", lines


def _format_duplicates(title: str, groups: Sequence[Sequence[ImageEntry]]) -> Section:
    """List groups with conflicting labels first, then groups that leak across splits."""
    if not groups:
        return f"{title}: none", []
    lines, leak_count = [], 0
    for group in sorted(groups, key=_count_labels_and_splits, reverse=True):
        label_count, split_count = _count_labels_and_splits(group)
        line = ", ".join(entry.name for entry in group[:_MAX_NAMES_PER_GROUP])
        if len(group) > _MAX_NAMES_PER_GROUP:
            line += f" and {len(group) - _MAX_NAMES_PER_GROUP:,} more"
        if label_count > 1:
            line += " (labels differ)"
        if split_count > 1:
            line += " (in both splits)"
            leak_count += 1
        lines.append(line)
    heading = f"{title}: {sum(map(len, groups)):,} images in {len(groups):,} groups"
    if leak_count:
        heading += f", {leak_count:,} of them in both splits"
    return heading, lines


def _count_labels_and_splits(group: Sequence[ImageEntry]) -> tuple[int, int]:
    return len({entry.label for entry in group}), len({entry.split for entry in group})
