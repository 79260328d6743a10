import torch

from patchwash.attacks.rules import Auto
from patchwash.threats.ball import Ball


def step_sizes(losses):
    """The step size in force after each of these losses."""
    start = torch.full((1, 1, 2, 2), 0.5)
    rule, current, sizes = Auto(Ball(0.1), start, len(losses), 0.2), start, []
    for step, loss in enumerate(losses):
        current = rule.move(current, torch.ones_like(start), torch.tensor([loss]), start, step)
        sizes.append(float(rule.sizes))
    return sizes


def halvings(losses):
    sizes = step_sizes(losses)
    return [step for step in range(1, len(sizes)) if sizes[step] < sizes[step - 1]]


def test_a_stalled_run_halves_at_the_papers_checkpoints():
    assert halvings([1.0] * 100) == [22, 41, 57, 70, 80, 87, 93, 99]


def test_steady_progress_keeps_the_step():
    assert halvings([-float(step) for step in range(100)]) == []


def test_progress_in_under_three_steps_of_four_halves_it():
    assert halvings([-step + 2.0 * (step % 3 == 0) for step in range(100)])[0] == 22


def test_progress_without_a_new_best_halves_it_unless_it_was_just_halved():
    losses = [-1000.0] + [-float(step) for step in range(1, 100)]
    assert halvings(losses) == [41, 70, 87, 99]


def test_a_halving_restarts_from_the_best_point_with_momentum():
    images = torch.full((1, 1, 1, 1), 0.5)
    rule, current = Auto(Ball(0.5), images, 10, 0.1), images
    path = []
    for step, loss in enumerate([0.0, 1.0, 2.0]):
        current = rule.move(current, torch.ones_like(images), torch.tensor([loss]), images, step)
        path.append(float(current))
    # 0.4 - 0.75 * 0.1 - 0.25 * 0.1; then from 0.5: 0.5 - 0.75 * 0.05 + 0.25 * (0.5 - 0.4)
    assert torch.allclose(torch.tensor(path), torch.tensor([0.4, 0.3, 0.4875]))
