"""A JUnit report of one case, with the names that pytest would give it."""

from xml.etree.ElementTree import Element, SubElement, tostring

from pytest_hwbench.records.results import CaseResult
from pytest_hwbench.reports.wording import printable


def junit(case: CaseResult, explanation: str, errors: list[str], seconds: float) -> str:
    """`errors` are what failed the run as a whole."""
    file, _, name = printable(case.id).partition("::")
    kind = {"failed": "failure", "not-run": "skipped"}.get(
        case.outcome, "error" if errors else None
    )
    kinds = {"failures": "failure", "errors": "error", "skipped": "skipped"}
    totals = {total: str(int(kind == each)) for total, each in kinds.items()}
    root, time = Element("testsuites"), f"{seconds:.3f}"
    suite = SubElement(root, "testsuite", totals, name="hwbench", tests="1", time=time)
    module = file.removesuffix(".py").replace("/", ".")
    test = SubElement(suite, "testcase", classname=module, name=name, time=time)
    if kind:
        text = printable("\n".join(errors) if kind == "error" else explanation)
        SubElement(test, kind, message=text.partition("\n")[0]).text = text
    return tostring(root, encoding="unicode", xml_declaration=True)
