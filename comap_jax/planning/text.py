"""A plan, for a person to read."""

from typing import Any


def _gib(count: float) -> str:
    return f"{count / 2**30:.2f}"


def _duration(seconds: float) -> str:
    if seconds > 5400:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.0f} min" if seconds > 90 else f"{seconds:.2g} s"


def describe(plan: dict[str, Any]) -> str:
    mesh = ", ".join(f"{axis} {size}" for axis, size in plan["mesh"].items())
    lines = [
        f"{'Fits' if plan['fits'] else 'Does not fit'} {plan['slices']} x {plan['topology']} ({mesh}): "
        f"{_gib(plan['peak_hbm_bytes'])} of {_gib(plan['hbm_bytes'])} GiB on each chip.",
        "",
    ]
    for phase, parts in plan["memory"].items():
        terms = " + ".join(f"{_gib(size)} {part.replace('_', ' ')}" for part, size in parts.items() if size)
        lines.append(f"  {phase.replace('_', '-'):9}{_gib(sum(parts.values())):>7} = {terms}")
    if step := plan.get("step"):
        estimate, sizes = plan["roofline_estimate"], plan["workload"]
        lines += [
            "",
            f"A step of {step['batch_decisions']} decisions, in rows of {step['row_length']} tokens, does "
            f"{step['flops'] / 1e12:,.1f} TFLOP: {step['flops_ratio']:.2f} times the useful work.",
            *[f"  kernels: {', '.join(step['kernels']) or 'none'}"] * plan["compiled"],
            *(
                f"  {kind}: {sums['calls']:,.0f} calls, {_gib(sums['bytes'])} GiB"
                for kind, sums in step["collectives"].items()
            ),
            "",
            f"Roofline estimate at peak rates, for episodes of {sizes['steps']} steps. Real times will be longer.",
            f"  step: {_duration(estimate['step_seconds'])} (arithmetic {_duration(estimate['arithmetic_seconds'])}, "
            f"collectives {_duration(estimate['collective_seconds'])})",
            f"  run: {_duration(estimate['run_seconds'])} (training {_duration(estimate['training_seconds'])}, "
            f"sampling {_duration(estimate['sampling_seconds'])})",
        ]
    return "\n".join([*lines, *(f"\n{advice}" for advice in plan["advice"])])
