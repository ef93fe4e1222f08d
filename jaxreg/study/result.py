"""The results of a study."""

from collections.abc import Container, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxreg.errors import InputError
from jaxreg.inference.wald import check_level
from jaxreg.report.summary import Printable, Summary
from jaxreg.report.tables import format_with_errors, summarize_frame
from jaxreg.results.fit import Fit
from jaxreg.runtime.hardware import check_output_fits
from jaxreg.runtime.pickling import Picklable
from jaxreg.solvers.interfaces import Status
from jaxreg.study import html_report, measures
from jaxreg.study.accumulators import estimate_rate
from jaxreg.study.cell_runner import CellRunner
from jaxreg.study.grid import Cell, format_value, is_number
from jaxreg.study.measures import OMITTED_FIELD, STATUSES, Block
from jaxreg.study.pending import StoredRecord, find_pending
from jaxreg.study.plots import StudyPlots
from jaxreg.study.records import Record, RecordIndex
from jaxreg.study.replay import replay_data, replay_fit
from jaxreg.study.run_settings import RunSettings, merge_settings
from jaxreg.study.store import StudyStore

if TYPE_CHECKING:
    import pandas as pd

_MAIN_MEASURES = ("bias", "empirical_se", "model_se", "rmse", "coverage", "rejection")
_OPTIONAL_FIELDS = ("lower", "upper", "pvalue", "pvalue_truth", OMITTED_FIELD)
_MAX_LISTED_CELLS = 5


class StudyResult(Printable, Picklable):
    """The replicates of a study. `Study.run` returns it, and `StudyResult.open` reads a store.

    In its methods, keywords such as ``n=20`` select cells by their grid values.

    Attributes
    ----------
    seed : int
        The seed that was given or chosen, which repeats the run.
    settings : named tuple
        The run's ``reps`` and ``target_mcse``, descriptions of its ``generator`` and ``methods``,
        and the ``versions`` of jaxreg, Python, JAX and NumPy.
    """

    def __init__(
        self,
        index: RecordIndex,
        seed: int,
        settings: RunSettings,
        runners: Sequence[CellRunner] = (),
        stored: Sequence[StoredRecord] = (),
    ) -> None:
        self._index, self.seed, self.settings = index, seed, settings
        self._cells, self._records = index
        self._runners, self._stored = runners, stored

    @classmethod
    def open(cls, store: Any) -> Self:
        """Read the study in the directory `store`, finished or not, without its functions."""
        study_store = StudyStore(store)
        stored = study_store.load_records()
        started = [entry for entry in stored if entry.record.reps]
        cells = _map_cells(started)
        indices = {stored_index: index for index, stored_index in enumerate(cells)}
        records = [e.record._replace(cell_index=indices[e.record.cell_index]) for e in started]
        index, seed = RecordIndex(list(cells.values()), records), study_store.choose_seed(None)
        return cls(index, seed, merge_settings([entry.history for entry in stored]), (), stored)

    @property
    def level(self) -> float:
        """The study's confidence level."""
        return self._records[0].targets.level

    @property
    def grid(self) -> "pd.DataFrame":
        """A table with a row for each cell, including those that have no replicates yet."""
        import pandas as pd

        return pd.DataFrame(list(_map_cells(self._stored).values() or self._cells))

    @property
    def pending(self) -> "pd.DataFrame":
        """A table of the cells and methods that the store's latest run of them has not finished.

        ``reps`` counts the stored replicates. ``planned`` is the number requested or, under
        ``target_mcse``, its limit. The table of a finished study is empty.
        """
        import pandas as pd

        names = [*self._cells[0], "method", "reps"]
        rows = [
            [*(entry.cell[name] for name in names[:-2]), entry.record.method, entry.record.reps, n]
            for entry, n in self._pending
        ]
        return pd.DataFrame(rows, columns=[*names, _rename_column("planned", names)])

    def replicates(self, method: str | None = None, **cell: Any) -> "pd.DataFrame":
        """Return a table with one row for each cell, method, parameter and replicate.

        Its columns are ``estimate``, ``stderr`` and ``status``. A method with its own inference
        adds ``lower`` and ``upper``, or ``pvalue`` and ``pvalue_truth`` (that of the true value).
        One that has left a term out adds ``omitted``.
        """
        import pandas as pd

        records = self._index.select(method, cell)
        sizes = [record.reps for record in records for _ in record.names]
        check_output_fits(sum(sizes) * (len(self._cells[0]) + 6), "the table of replicates")
        columns = {name: x.array.repeat(sizes) for name, x in self._create_table(records).items()}
        columns["rep"] = np.concatenate([np.arange(size) for size in sizes])
        blocks = [record.store.read(range(record.reps)) for record in records]
        optional = [field for field in _OPTIONAL_FIELDS if any(field in block for block in blocks)]
        for field in ("estimate", "stderr", "status", *optional):
            fill = False if field == OMITTED_FIELD else np.nan
            parts = (np.broadcast_to(b.get(field, fill), b["estimate"].shape) for b in blocks)
            values = np.concatenate([part.ravel() for part in parts])
            if field == "status":
                values = pd.Categorical.from_codes(values, STATUSES, validate=False)
            columns[_rename_column(field, columns)] = values
        return pd.DataFrame(columns, copy=False)

    def summary(self, level: float | None = None) -> "pd.DataFrame":
        """Return the performance measures, with Monte Carlo standard errors, at this `level`.

        There is a row for each cell, method and parameter. ``omitted`` counts the replicates in
        which the method's selection left the term out, and ``failed`` the others without a finite
        estimate and standard error. The measures are over the rest. ``coverage_all`` and
        ``rejection_all`` are over all: a failed interval or test neither covers nor rejects, and an
        omitted term covers only a true value of zero. ``boundary`` counts the replicates with that
        status, whether they failed or not.
        """
        parts = [
            measures.compute_measures(partial(_read_blocks, r, level), _get_targets(r, level))
            for r in self._records
        ]
        return self._create_table(self._records, parts)

    def contrast(self, reference: str | None = None, level: float | None = None) -> "pd.DataFrame":
        """Compare each method with `reference` (by default the first) on the same data sets.

        It returns the differences in ``bias``, ``mse``, ``coverage`` and ``rejection``, and the
        percent ``precision_gain``, over the ``pairs`` of replicates that are usable in both.
        """
        reference = self._records[0].method if reference is None else reference
        bases = {base.cell_index: base for base in self._index.select(reference, {})}
        compared, parts = [], []
        for record in self._records:
            base = bases.get(record.cell_index, record)
            names = tuple(name for name in record.names if name in base.names)
            if names and base is not record:
                reps, width = min(record.reps, base.reps), max(len(record.names), len(base.names))
                pairs = (_read_outcomes(r, names, level, reps, width) for r in (record, base))
                truths = [r.targets.truth[_find_rows(r, names)] for r in (record, base)]
                parts.append(measures.compute_contrast(zip(*pairs, strict=True), truths))
                compared.append(record._replace(names=names))
        if not parts:
            raise InputError(f"No other method shares a parameter with {reference!r}.")
        return self._create_table(compared, parts, reference=reference)

    def failures(self) -> "pd.DataFrame":
        """Return the number and rate of the replicates that `summary` counts as ``failed``.

        There is a row for each cell, method, parameter and ``status`` that has any. The status
        ``"boundary"`` has a row even if none failed, with its count in the column ``boundary``.
        """
        import pandas as pd

        parts = []
        for record in self._records:
            failed, totals = measures.count_failures(record.read_blocks())
            boundary = np.zeros_like(failed)
            boundary[:, Status.BOUNDARY] = totals[Status.BOUNDARY]
            parts.append((failed, boundary, np.full_like(failed, record.reps)))
        failed, boundary, reps = map(np.concatenate, zip(*parts, strict=True))
        rows, codes = indices = np.nonzero(failed + boundary)
        failed, reps, status = (
            failed[indices],
            reps[indices],
            pd.Categorical.from_codes(codes, STATUSES),
        )
        rate = estimate_rate(failed, reps)
        values = {"status": status, "reps": reps, "failed": failed, "rate": rate.value}
        values |= {"rate_mcse": rate.error, "boundary": boundary[indices]}
        keys = self._create_table(self._records).take(rows).reset_index(drop=True)
        return _append_columns(keys, values)

    def data(self, rep: int, /, **cell: Any) -> dict[str, Any]:
        """Draw the columns of replicate `rep` again. Raise if they differ from the run's."""
        return replay_data(*self._find_replicate(rep, None, cell))

    def fit(self, rep: int, method: str | None = None, /, **cell: Any) -> Fit:
        """Return the complete `Fit` of replicate `rep` by `method`, by default the first."""
        return replay_fit(*self._find_replicate(rep, method, cell))

    @property
    def plot(self) -> StudyPlots:
        """The plots: `measure`, `power`, `nested_loop`, `zip` and `distribution`."""
        return StudyPlots(self._index)

    def write_report(
        self, path: Any, title: str | None = None, params: str | Sequence[str] | None = None
    ) -> None:
        """Write the design, measures, failures and plots to `path`, as one standalone HTML file.

        An existing file is replaced atomically. `params` selects the parameters. By default all are
        tabulated, and those with a true value are plotted.
        """
        html_report.write_report(self, self._index, path, title, params)

    def __repr__(self) -> str:
        methods = len({record.method for record in self._records})
        counts = sorted({record.reps for record in self._records})
        reps = " to ".join(f"{count:,}" for count in dict.fromkeys((counts[0], counts[-1])))
        # Under a target, finding the pending cells reads their replicates.
        cells = [] if self._is_large and self.settings.target_mcse else self._pending_cells
        pending = f", {len(cells):,} cells pending" if cells else ""
        size = f"{len(self._cells)} cells, {methods} methods, {reps} replicates"
        return f"<StudyResult: {size}{pending}>"

    def _create_summary(self, max_rows: int | None) -> Summary:
        keys, title = [*self._cells[0], "method", "param"], f"Simulation study, seed {self.seed}"
        if cells := self._pending_cells:
            title += f", unfinished{format_cells(' in ', cells)}"
        return summarize_measures(self.summary(), keys, title, max_rows)

    @cached_property
    def _pending(self) -> list[tuple[StoredRecord, int]]:
        return find_pending(self._stored)

    @property
    def _pending_cells(self) -> list[Cell]:
        return list(_map_cells([entry for entry, _ in self._pending]).values())

    @property
    def _is_large(self) -> bool:
        return sum(record.reps * len(record.names) for record in self._records) > 10**7

    def _find_replicate(self, rep: int, method: str | None, cell: Cell) -> tuple:
        if not self._runners:
            raise InputError("A replay needs the generator. Run the study with this store.")
        record = self._index.select_one(method, cell)
        if rep not in range(record.reps):
            raise InputError(f"rep must be from 0 to {record.reps - 1}, not {rep!r}.")
        return self._runners[record.cell_index], record, int(rep)

    def _create_table(
        self, records: list[Record], parts: Sequence[Block] = (), **constants: str
    ) -> "pd.DataFrame":
        """Return a row for each parameter of `records`, with the columns of their `parts`."""
        import pandas as pd

        keys = pd.DataFrame(
            {**self._cells[record.cell_index], "method": record.method, "param": name, **constants}
            for record in records
            for name in record.names
        )
        return _append_columns(keys, measures.concatenate_blocks(parts)) if parts else keys


def format_cells(prefix: str, cells: Sequence[Cell]) -> str:
    """Return `prefix` and a short list of `cells`, or nothing for a study without a grid."""
    texts = [
        ", ".join(f"{name}={x if is_number(x) else format_value(x)}" for name, x in cell.items())
        for cell in cells[:_MAX_LISTED_CELLS]
    ]
    texts += ["..."] * (len(cells) > _MAX_LISTED_CELLS)
    count = f"{len(cells):,} cells" if len(cells) > 1 else "1 cell"
    return f"{prefix}{count} ({'; '.join(texts)})" if cells[0] else ""


def summarize_measures(table: Any, keys: list[str], title: str, max_rows: int | None) -> Summary:
    names = [name for name in _MAIN_MEASURES if table[name].notna().any()]
    errors = table[[f"{name}_mcse" for name in names]].to_numpy()
    counts = [_rename_column(name, keys) for name in ("boundary", "omitted")]
    counts = ["reps", "failed", *(name for name in counts if table[name].any())]
    labels = table[[*keys, *counts]].map(lambda x: x if is_number(x) else format_value(x))
    table = labels.join(format_with_errors(table[names], errors, (3, 2)))
    return summarize_frame(table, [title], ["Monte Carlo standard errors in parentheses"], max_rows)


def _map_cells(entries: Sequence[StoredRecord]) -> dict[int, Cell]:
    return {entry.record.cell_index: entry.cell for entry in entries}


def _rename_column(name: str, existing_names: Container[str]) -> str:
    """A column that has the name of a grid variable gets a trailing underscore."""
    return _rename_column(f"{name}_", existing_names) if name in existing_names else name


def _append_columns(keys: "pd.DataFrame", columns: Mapping[str, Any]) -> "pd.DataFrame":
    import pandas as pd

    renamed = {_rename_column(name, keys): values for name, values in columns.items()}
    return pd.concat([keys, pd.DataFrame(renamed)], axis=1)


def _find_rows(record: Record, names: Sequence[str]) -> list[int]:
    return [record.names.index(name) for name in names]


def _get_targets(record: Record, level: float | None) -> measures.Targets:
    return record.targets if level is None else record.targets._replace(level=check_level(level))


def _read_blocks(record: Record, level: float | None, *window: int) -> Iterator[Block]:
    """A method's own intervals are valid only at the study's level; at another they are NaN."""
    invalid = ("lower", "upper") * (_get_targets(record, level).level != record.targets.level)
    for block in record.read_blocks(*window):
        yield block | {field: block[field] * np.nan for field in invalid if field in block}


def _read_outcomes(
    record: Record, names: Sequence[str], level: float | None, *window: int
) -> Iterator[Block]:
    rows = _find_rows(record, names)
    for block in _read_blocks(record, level, *window):
        outcomes = measures.compute_outcomes(block, _get_targets(record, level))
        yield {name: values[rows] for name, values in outcomes.items()}
