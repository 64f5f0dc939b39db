"""Describes a comparison in sentences, for the log and the page."""

from pathlib import Path

from mmplda.evaluation.scores import MIN_DIFFERING_IMAGES


def describe_conclusion(result: dict) -> str:
    """Returns a one-sentence conclusion from the content of ``compare.json``."""
    if result["gain_interval"] is None:
        if not result["differing_images"]:
            return "The two models agree on all these images."
        if result["excluded_image_count"]:
            return "With no score, a change may be for the better or the worse."
        return "With no labels, there is no score: a change may be for the better or the worse."
    low, high = result["gain_interval"]
    if low > 0:
        return "After is better than before."
    if high < 0:
        return "After is worse than before."
    return "No clear difference: the gain's interval includes 0."


def _describe_scores(result: dict) -> str:
    low, high = result["gain_interval"]
    return (
        f"{result['metric']} on {result['images']:,} images: "
        f"{result['before']:.2f} before, {result['after']:.2f} after. "
        f"The gain is {result['gain']:+.2f}, with a 95% interval of {low:+.2f} to {high:+.2f}."
    )


def _describe_changes(result: dict) -> str:
    text = f"The models differ on {result['differing_images']:,} of {result['images']:,} images"
    if result["unit"] == "images":
        return f"{text}."
    return f"{text}, in {result['changed_share']:.1f}% of all {result['unit']}."


def _advise_labels(result: dict) -> str:
    needed, listed = result["labels_needed"], len(result["images_to_label"])
    text = (
        f"About {needed:,} labelled images would settle it: {MIN_DIFFERING_IMAGES} on which the "
        "models differ are usually enough, if one is the better on 3 in 4"
    )
    if listed < needed:
        return f"{text}. There are only {listed:,} here: label them all, and more if you can."
    return f"{text}. Label the random sample that compare.html lists."


def describe_evidence(result: dict) -> list[str]:
    """Returns the sentences that support the conclusion."""
    if result["gain_interval"] is not None:
        return [_describe_scores(result), _describe_changes(result)]
    return [_describe_changes(result), _advise_labels(result)] if result["labels_needed"] else []


def describe_comparison(result: dict) -> str:
    models = [f"Before: {result['models']['before']}", f"After: {result['models']['after']}"]
    sentences = [describe_conclusion(result), *describe_evidence(result), *result["notes"]]
    return "\n".join(models + sentences)


def recommend_model(result: dict, before_path: Path | str) -> list[str]:
    """Returns a line that names the first model if it scored higher, and otherwise no line."""
    if result["gain"] is None or result["gain"] >= 0:
        return []
    if result["gain_interval"][1] < 0:
        return [f"Use {before_path} instead: it scored {-result['gain']:.2f} higher."]
    return [f"{before_path} scored {-result['gain']:.2f} higher, within the noise. Use it instead."]
