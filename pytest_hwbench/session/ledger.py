"""What a run does with its results: baselines, the reports' files and the summary."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from pytest_hwbench.engine.machine_log import MachineLog
from pytest_hwbench.errors import HwbenchError
from pytest_hwbench.options import EVERY_CASE, OUTPUT_FLAGS, Options
from pytest_hwbench.records.baselines import BaselineStore
from pytest_hwbench.records.files import FORMAT, check_writable, is_stream, write_record
from pytest_hwbench.records.results import CaseResult, Edit, Results, Shard, is_named
from pytest_hwbench.redaction import redact
from pytest_hwbench.reports import machines, outputs, terminal
from pytest_hwbench.reports.annotations import annotations
from pytest_hwbench.reports.explanation import deserves_explaining
from pytest_hwbench.reports.tables import wrapped
from pytest_hwbench.reports.wording import plural
from pytest_hwbench.session.review import Review
from pytest_hwbench.session.rules import unmatched_names
from pytest_hwbench.verdict.runs import NOTHING_COMPARED, compared_nothing

_UNFINISHED = "the run did not finish: it was killed, or is still going"


class Ledger:
    """Gathers a run's results, and writes its baselines and reports."""

    def __init__(self, options: Options, *, in_any_order: bool = False) -> None:
        """`in_any_order` is whether the order in which the cases end is a matter of chance."""
        self.cases: list[CaseResult] = []
        self.review = Review()
        self.has_unapproved_edits = False
        self._options = options
        self._in_any_order = in_any_order
        self._remarks: list[str] = []
        self._errors: list[str] = []
        self._edit_lines: list[str] = []
        self._saved = 0
        self._written = False

    def begin(self, other_outputs: Mapping[str, Path]) -> None:
        """Refuse what can't be written before time is spent, and replace an older run's results."""
        options = self._options
        paths = {OUTPUT_FLAGS[kind]: path for kind, path in options.outputs.items()}
        outputs.check_distinct(paths | dict(other_outputs))
        outputs.check(options.outputs)
        if options.save_baseline:
            check_writable(options.baseline_dir)
        outputs.discard(options.outputs)
        self._checkpoint()

    def add(self, case: CaseResult, explanation: str, *, passed: bool) -> None:
        """`passed` is whether its test did. If not, the failure has shown the explanation."""
        self.cases.append(case)
        self._checkpoint()
        if not (passed and (case.measurement or case.count)):
            return
        if deserves_explaining(case):
            self._remarks.append(explanation)
        oversubscribed = case.measurement and case.measurement.oversubscribed
        if self._options.save_baseline and case.outcome == "passed" and not oversubscribed:
            try:
                BaselineStore(self._options.baseline_dir).save_case(case)
                self._saved += 1
            except HwbenchError as error:
                cure = "; `hwbench accept` can make it from the results" * bool(self._options.json)
                self._errors.append(f"the baseline of {case.id} was not saved: {error}{cure}")

    def finish(
        self, errors: list[str], causes: list[str], otherwise: str | None = None
    ) -> list[str]:
        """Write the reports, and return all that fails the run as a whole.

        The `causes` are errors that the user has seen already. `otherwise` is why the run has
        failed, if nothing else says.
        """
        options, cases, review = self._options, self.cases, self.review
        errors = [*errors, *self._errors, *review.errors]
        only_simulated = any(case.simulated for case in cases) and not options.count
        if (options.comparing or options.save_baseline) and only_simulated:
            errors.append(
                "a case on a simulated GPU has no speed, so it is never compared or saved "
                "(--hw-count compares its work)"
            )
        must_compare = options.comparing and not review.ref_has_no_benchmark
        if not (errors or causes) and must_compare and compared_nothing(cases):
            errors.append(NOTHING_COMPARED)
        failed = any(case.outcome == "failed" for case in cases)
        if not (errors or causes) and options.save_baseline and not (self._saved or failed):
            fate = "none can be saved" if cases else "no benchmark ran"
            errors.append(f"--save-baseline was given, and {fate}")
        if not failed:  # A case that failed may be the one that has the metric.
            fatal, others = unmatched_names(options, cases)
            errors += fatal
            self._remarks += others
        if options.compare_baseline or options.save_baseline:
            MachineLog().learn(cases)
        self._remarks += review.remarks
        edits = self._unwaived(review.edits)
        if not (errors or causes or failed) and otherwise:
            causes = [otherwise]
        results = self._results([*causes, *errors], edits)
        self._edit_lines = terminal.edit_lines(results)
        self.has_unapproved_edits = bool(edits) and not options.approve_edits
        if self.has_unapproved_edits and options.compare_ref:
            self._edit_lines.append("  if intended: add --hw-accept CASE, or --hw-approve-edits")
        self._written = True
        return [*errors, *outputs.write(options.outputs, results)]

    def _unwaived(self, edits: list[Edit]) -> list[Edit]:
        """The edits that `--hw-accept` doesn't name."""
        accept = self._options.accept
        ids = [*(case.id for case in self.cases), *(edit.subject for edit in edits)]
        waived = [edit for edit in edits if any(is_named(edit.subject, name) for name in accept)]
        self._remarks += [f"{x.subject}: {x.detail} (waived by --hw-accept)" for x in waived]
        self._remarks += [
            f"--hw-accept {name} names no case of this run"
            for name in accept
            if name != EVERY_CASE and not any(is_named(case_id, name) for case_id in ids)
        ]
        return [edit for edit in edits if edit not in waived]

    def summarize(self, line: Callable[..., None], *, verbose: bool) -> None:
        """`line` prints a text, and takes its colour as pytest's terminal does."""
        cases = sorted(self.cases, key=lambda case: case.id)
        if cases:
            line(terminal.tables(cases, verbose=verbose))
        for remark in terminal.remarks([case for case in cases if not deserves_explaining(case)]):
            line(wrapped(remark))
        for remark in self._remarks:
            line(wrapped(remark), yellow=True)
        for report in machines.reports(cases):
            line(wrapped(str(report)), red=report.fails, yellow=not report.fails)
        for text in self._edit_lines:
            line(text, red=self.has_unapproved_edits)
        if os.environ.get("GITHUB_ACTIONS") == "true":
            for text in annotations(cases):
                line(text)
        if self._saved:
            folder = self._options.baseline_dir
            line(f"saved {plural(self._saved, 'baseline')} in {folder}")

    def _results(self, errors: list[str], edits: list[Edit]) -> Results:
        options, folder = self._options, self._options.baseline_dir
        in_project = folder.is_relative_to(options.root)
        return Results(
            format=FORMAT,
            created_at=datetime.now(UTC).replace(microsecond=0),
            baseline_dir=folder.relative_to(options.root).as_posix() if in_project else None,
            errors=redact(errors),
            shard=options.shard and Shard(index=options.shard[0], count=options.shard[1]),
            edits=edits,
            edits_approved=options.approve_edits,
            ref_has_no_benchmark=self.review.ref_has_no_benchmark,
            cases=sorted(self.cases, key=lambda case: case.id)
            if self._in_any_order
            else self.cases,
        )

    def _checkpoint(self) -> None:
        """Keep the finished cases on disk, should the run be killed."""
        if (path := self._options.json) and not is_stream(path):
            with suppress(HwbenchError):  # The last write reports it.
                write_record(path, self._results([_UNFINISHED], []))

    def write_unfinished(self, cause: str) -> None:
        """Write the reports, if the run never got as far as `finish`."""
        if not self._written:
            outputs.write(self._options.outputs, self._results([cause], []))
