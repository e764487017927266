"""Learning rate, patch dropping and sparsity schedules, as pure functions of the step."""

from collections.abc import Callable

from paddle.optimizer import lr

from paddle_vit.config import Recipe

_MIN_LR = 1e-5
_PRUNING_ROUND_COUNT = 16


def get_scheduler(epochs: int, warmup_epochs: int, learning_rate: float) -> lr.LRScheduler:
    """Create the tutorial's learning rate schedule: linear warmup, then cosine decay.

    Args:
        epochs: The length of the cosine decay, in epochs.
        warmup_epochs: The length of the warmup, in epochs.
        learning_rate: The peak learning rate.

    Returns:
        A Paddle scheduler. Call its `step()` once per epoch.
    """
    peak_lr = float(learning_rate)
    min_lr = min(_MIN_LR, peak_lr / 2)
    cosine = lr.CosineAnnealingDecay(peak_lr, T_max=max(epochs, 1), eta_min=min_lr)
    if warmup_epochs == 0:  # LinearWarmup rejects 0
        return cosine
    return lr.LinearWarmup(cosine, warmup_epochs, min_lr, peak_lr)


def create_lr_schedule(recipe: Recipe, steps_per_epoch: int) -> Callable[[int], float]:
    """Return a function from the step to the learning rate, as a fraction of its peak."""
    if recipe.schedule == "constant" or recipe.lr == 0:
        return lambda step: 1.0
    if recipe.schedule == "tutorial":
        scheduler, factors = get_scheduler(recipe.epochs, recipe.warmup_epochs, recipe.lr), []
        for _ in range(recipe.epochs):
            factors.append(scheduler() / recipe.lr)
            scheduler.step()
        return lambda step: factors[step // steps_per_epoch]
    total_steps = recipe.epochs * steps_per_epoch
    warmup = min(recipe.warmup_steps, total_steps // 5) + 1
    return lambda step: min((step + 1) / warmup, 1.0, (1 - step / total_steps) / (1 - recipe.hold))


def get_patch_keep_ratio(recipe: Recipe, progress: float) -> float:
    """Return the fraction of patches kept at `progress` (0 to 1). It reaches 1 at 0.8."""
    return min(1.0, recipe.first_patches + (1 - recipe.first_patches) * progress / 0.8)


def get_target_sparsity(recipe: Recipe, step: int, total_steps: int) -> float | None:
    """Return the sparsity to prune to before `step`, if any (cubic ramp; Zhu and Gupta, 2017)."""
    last_step = int(recipe.prune_until * total_steps)
    interval = max(1, last_step // _PRUNING_ROUND_COUNT)
    if not recipe.sparsity or step > last_step or (last_step - step) % interval:
        return None
    return recipe.sparsity * (1 - (1 - step / last_step) ** 3) if last_step else recipe.sparsity
