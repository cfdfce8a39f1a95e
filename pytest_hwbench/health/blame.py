"""From every part's samples to a fleet's report: who is to blame, and what can't be known."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from statistics import median

from pytest_hwbench.diagnosis.lines import grouped
from pytest_hwbench.health.faults import faults_of, is_capped
from pytest_hwbench.health.records import Health, HealthReport, Judged, PastSpeeds, Sampled
from pytest_hwbench.health.slowness import THRESHOLDS, judge_parts
from pytest_hwbench.records.files import FORMAT

_EVEN_SHARE = 0.7
_NEXT_STEPS = {
    "wrong": "take it out of use, and run its vendor's diagnostics, such as `dcgmi diag -r 3`",
    "down": "check that the host is up, and that the launcher reaches it without a password",
    "hung": "look at the host's kernel log and its load, and reboot it if they show nothing",
    "accelerator": "make sure that nothing else uses it, check its cooling, and reset it",
    "core": "look for another process on that core, and check the CPU's governor",
    "host": "check that the host is idle, and then its disk, its cables and its network cards",
    "link": "check the cable, the ports and the switch between its two ends",
}


def diagnose_fleet(
    parts: Sequence[Sampled], past: PastSpeeds, threshold: float | None = None
) -> HealthReport:
    parts = _with_even_links_alike(parts)
    judged = judge_parts(parts, past, threshold)
    for index, verdict, reason in [*_failures(parts), *_wrong_answers(parts)]:
        judged[index] = _blamed(judged[index], verdict, reason)
    by_model = grouped((part for part in parts if part.condition), lambda part: part.model)
    for index, part in enumerate(parts):
        for fault in reversed(list(faults_of(part, by_model.get(part.model, [])))):
            judged[index] = _blamed(judged[index], *fault)
    devices = [part for part in judged if part.is_device]
    hosts = {part.host: part for part in judged if part.kind == "host"}
    for host in {part.host for part in devices if part.verdict != "healthy"} & hosts.keys():
        if hosts[host].verdict == "slow":  # A bad device holds back all that its host does.
            hosts[host] = hosts[host].model_copy(update={"verdict": "healthy", "evidence": []})
    # A link's ends, by its host and their names. A link between hosts has no host.
    ends = {(part.host, part.name): part for part in devices}
    ends |= {("", host): part for host, part in hosts.items()}
    links = _trace_links([part for part in judged if part.kind == "link"], ends)
    return HealthReport(
        format=FORMAT,
        created_at=datetime.now(UTC).replace(microsecond=0),
        devices=[_with_next_step(part) for part in ends.values() if part.is_device],
        hosts=[_with_next_step(part) for part in ends.values() if part.kind == "host"],
        links=list(map(_with_next_step, links)),
        notes=list(dict.fromkeys(_limits(parts, past))),
    )


def _blamed(part: Judged, verdict: Health, reason: str, *next_steps: str) -> Judged:
    return part.model_copy(
        update={
            "verdict": verdict if part.verdict in ("healthy", "slow") else part.verdict,
            "evidence": [reason, *part.evidence],
            "next_steps": list(dict.fromkeys([*next_steps, *part.next_steps])),
        }
    )


def _with_next_step(part: Judged) -> Judged:
    if part.next_steps or not part.evidence:
        return part
    step = _NEXT_STEPS.get(part.verdict) or _NEXT_STEPS[part.kind]
    return part.model_copy(update={"next_steps": [step]})


def _with_even_links_alike(parts: Sequence[Sampled]) -> list[Sampled]:
    """Links inside a host are peers only if most are equally fast, as through a switch.

    Otherwise some are narrower by design, and a link's peers are its twins in other hosts.
    """
    inside = grouped((x for x in parts if x.is_link_in_host and x.samples), lambda x: x.host)
    uneven = {host for host, links in inside.items() if not _has_even_links(links)}
    regrouped = list(parts)
    for index, part in enumerate(parts):
        if part.kind == "link" and part.host in uneven:
            regrouped[index] = part.model_copy(update={"model": f"{part.model}, {part.name}"})
    return regrouped


def _has_even_links(links: Sequence[Sampled]) -> bool:
    """They are also even if only one device's are not. Of three, two may share a bridge."""
    ends = {end for link in links for end in link.ends}
    for left_out in [None, *(ends if len(ends) > 3 else ())]:
        speeds = [
            median(x) for each in links if left_out not in each.ends for x in each.samples.values()
        ]
        near = [x for x in speeds if abs(x / median(speeds) - 1) < THRESHOLDS["link"] / 2]
        if len(near) >= (1 if left_out else _EVEN_SHARE) * len(speeds):
            return True
    return False


def _failures(parts: Sequence[Sampled]) -> Iterator[tuple[int, Health, str]]:
    for index, part in enumerate(parts):
        if part.error and part.is_device:
            yield index, "wrong", f"it gave no answer: {part.error}"
        elif part.error:
            yield index, "hung" if part.hung else "down", part.error


def _wrong_answers(parts: Sequence[Sampled]) -> Iterator[tuple[int, Health, str]]:
    digests: defaultdict[tuple[str, str], Counter[int]] = defaultdict(Counter)
    for part in parts:
        if part.digest is not None and not part.wrong_answers:
            digests[part.model, part.software][part.digest] += 1
    for index, part in enumerate(parts):
        votes = digests[part.model, part.software]
        if part.wrong_answers:
            reason = "a matrix product was not the known answer, or differed between repeats"
            yield index, "wrong", f"{reason}, in {part.wrong_answers:,} of its rounds"
        elif part.digest is not None and len(votes) > 1:
            [(usual, most), (_, next_most)] = votes.most_common(2)
            if most == next_most:
                reason = "like devices disagree on a matrix product, and none has a majority"
                yield index, "wrong", f"{reason}, so it may be this one or another"
            elif part.digest != usual:
                reason = f"its matrix product differs from that of {most:,} like devices"
                yield index, "wrong", reason


def _trace_links(links: list[Judged], ends: dict[tuple[str, str], Judged]) -> list[Judged]:
    """Blame the end that most of its bad pairs share, and otherwise the link. This edits `ends`."""
    tested: defaultdict[tuple[tuple[str, str], str | None], list[Judged]] = defaultdict(list)
    for link in links:
        for name in link.ends:
            tested[(link.host, name), link.through].append(link)
    for (end, through), own in tested.items():
        bad = [link for link in own if link.verdict != "healthy"]
        if end in ends and len(bad) >= 2 and 2 * len(bad) > len(own):
            what = "link to the other devices" if end[0] else "network link"
            what += f" at {through}" if through else ""
            reason = (
                f"its {what}: {len(bad)} of its {len(own)} pairs are slow or fail, "
                f"such as {bad[0].label} ({bad[0].evidence[0]})"
            )
            ends[end] = _blamed(ends[end], "slow", reason, f"check its {what}")

    traced = list(links)
    for index, link in enumerate(links):
        # A link with a bad end keeps its verdict. Without evidence, it is no suspect of its own.
        if any(ends[link.host, name].verdict != "healthy" for name in link.ends):
            traced[index] = link.model_copy(update={"evidence": []})
    return traced


def _limits(parts: Sequence[Sampled], past: PastSpeeds) -> Iterator[str]:
    for part in parts:
        if (own := part.condition) and is_capped(own):
            yield f"A {part.model} has a lowered power limit, of {own.power_limit_watts:.0f} W."
    sizes = Counter(part.model for part in parts if part.samples)
    for part in parts:
        if part.kind == "host" or not part.samples or part.is_link_in_host:
            continue
        what = "link between hosts" if part.kind == "link" else part.model
        nouns = "cores" if part.kind == "core" else f"devices ({part.model})"
        if sizes[part.model] == 2:
            yield (
                f"Only two {nouns} are alike. If they differ, the slower is named, though the "
                "other could be the odd one. If both are slow, only their past or the catalogue "
                "can show it."
            )
        elif sizes[part.model] == 1 and part.key not in past:
            means = "only the catalogue" if part.peaks else "nothing"
            yield f"The one {what} has no peer and no past yet, so {means} can show it to be slow."
