"""A step's scored responses: one batch or, under DAPO's dynamic sampling, as many as it takes to fill one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from dsrlhf.data.batching import BatchOrder
from dsrlhf.data.examples import Prompt
from dsrlhf.trainers.ppo_responses import Responder
from dsrlhf.trainers.ppo_scored import Scored


def sample_and_score(responder: Responder, prompts: Sequence[Prompt], order: BatchOrder, step: int) -> Scored:
    run, filtering = responder.run, responder.settings.algorithm.filter_groups

    def draw(rows: list[int], retry: int) -> Scored:
        with run.timed("gen"):
            rollout = responder.generate([prompts[row] for row in rows], step, retry)
        with run.timed("reward"):
            return responder.rated(responder.score(rollout, step), "rollout")

    rows = order.batch(step)
    scored = draw(rows, 0)
    if not filtering.enable:
        return scored
    first, batches, spare = list(range(len(scored.samples))), 1, order.spare_batches(step)
    while len(groups := _differing_groups(scored)) < len(rows) and batches < (filtering.max_num_gen_batches or 0):
        scored, batches = scored.followed_by(draw(next(spare), batches)), batches + 1
    groups = groups[: len(rows)]
    run.record({"train/num_gen_batches": batches, "rollout/kept_prompts": len(groups)})
    # With none, the step goes on as it would without the filter. If that lasts, the guard pauses the run.
    return replace(scored, kept=[row for group in groups for row in group] or first)


def _differing_groups(scored: Scored) -> list[list[int]]:
    """The rows of each prompt whose responses do not all score alike."""
    groups: dict[int, list[int]] = defaultdict(list)
    for row, group in enumerate(scored.rollout.group_ids):
        groups[group].append(row)
    return [rows for rows in groups.values() if len({scored.scores.total[row] for row in rows}) > 1]
