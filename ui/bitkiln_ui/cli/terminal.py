"""What the command line shows: progress on stderr, and results on stdout."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TaskProgressColumn, TextColumn

from bitkiln.records.events import Emit, Event
from bitkiln.wording.markdown import one_line
from bitkiln.wording.units import human_seconds

_LOG_EVERY_SECONDS = 5


@contextmanager
def progress() -> Iterator[Emit]:
    """Bars on a terminal, and a line now and then in a log. Stray prints go to stderr too."""
    console = Console(stderr=True, markup=False, highlight=False)
    with redirect_stdout(sys.stderr):
        if console.is_terminal:
            bars = _Bars(console)
            with bars.progress:
                yield bars.show
        else:
            yield _Log().show


class _Bars:
    def __init__(self, console: Console) -> None:
        self.progress = Progress(
            TextColumn("{task.description:<10}", markup=False),
            BarColumn(bar_width=24),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=console,
            transient=True,
        )
        self._tasks: dict[str, TaskID] = {}

    def show(self, event: Event) -> None:
        if event.notice:
            self.progress.console.print(one_line(event.message))
            return
        if event.stage not in self._tasks:
            for task in self.progress.tasks:
                if task.total is None:
                    self.progress.update(task.id, total=1, completed=1, detail="")
            self._tasks[event.stage] = self.progress.add_task(event.stage, total=None, detail="")
        detail = "" if event.done >= event.total > 0 else _detail(event)
        self.progress.update(
            self._tasks[event.stage], completed=event.done, total=event.total or None, detail=detail
        )


class _Log:
    def __init__(self) -> None:
        self._last: float | None = None

    def show(self, event: Event) -> None:
        if event.notice:
            print(one_line(event.message), file=sys.stderr, flush=True)
        elif event.total:
            self._last = self._last or time.monotonic()
            if time.monotonic() - self._last > _LOG_EVERY_SECONDS:
                self._last = time.monotonic()
                line = f"{event.stage} {event.done / event.total:.0%}: {_detail(event)}"
                print(line, file=sys.stderr, flush=True)


def _detail(event: Event) -> str:
    left = f", {human_seconds(event.seconds_left)} left" if event.seconds_left else ""
    return one_line(event.message)[-60:] + left


def show_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def show_markdown(text: str) -> None:
    from rich.markdown import Markdown

    # In a pipe nothing is wrapped, so that a path or a link stays on one line.
    console = Console() if sys.stdout.isatty() else Console(width=1000)
    with console.capture() as rendered:
        console.print(Markdown(text))
    print("\n".join(line.rstrip() for line in rendered.get().splitlines()))
