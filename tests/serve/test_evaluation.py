import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sk

from lvqserve import Classifier, LvqError, metrics
from lvqserve.evaluation import evaluate
from tests.support import CLOTHES, DIGITS, X_CLOTHES, X_TEST, X_TRAIN, Y_TEST, class_folders, write


def by_scikit_learn(known, novel):
    is_known, score = np.r_[np.ones(len(known)), np.zeros(len(novel))], -np.r_[known, novel]
    fpr, tpr, _ = sk.roc_curve(is_known, score, drop_intermediate=False)
    return sk.roc_auc_score(is_known, score), fpr[np.argmax(tpr >= 0.95)]


@pytest.mark.parametrize("seed", range(20))
def test_ranking_measures_equal_scikit_learns(seed):
    random = np.random.default_rng(seed)
    known, novel = (random.normal(at, 1, random.integers(1, 200)).round(seed % 3) for at in (0, 2))
    found = [metrics.auroc(known, novel), metrics.fpr_at_95_tpr(known, novel)]
    assert [value for value, _ in found] == pytest.approx(by_scikit_learn(known, novel))
    assert all(0 <= low <= value <= high <= 1 for value, (low, high) in found)


@pytest.mark.parametrize(("hits", "count"), [(0, 10), (3, 1000), (7, 7)])
def test_wilson_equals_scipys(hits, count):
    wanted = stats.binomtest(hits, count).proportion_ci(method="wilson")
    assert metrics.wilson(hits, count) == pytest.approx(tuple(wanted), abs=1e-6)


def test_intervals_cover_the_truth():
    random, covered = np.random.default_rng(0), []
    truths = stats.norm.cdf([2 / 2**0.5, stats.norm.ppf(0.95) - 2])
    for _ in range(400):
        known, novel = random.normal(0, 1, 200), random.normal(2, 1, 100)
        spans = [measure(known, novel)[1] for measure in (metrics.auroc, metrics.fpr_at_95_tpr)]
        covered.append([low <= t <= high for t, (low, high) in zip(truths, spans, strict=True)])
    assert np.mean(covered, 0) == pytest.approx([0.95, 0.95], abs=0.035)


def test_evaluation_equals_scikit_learn_on_the_predictions(trained_model):
    classifier = Classifier(trained_model, margin=0.5)
    result = evaluate(classifier, DIGITS, [CLOTHES])
    known, novel = classifier.predict(X_TEST), classifier.predict(X_CLOTHES)
    guesses = [int(a.best_class) for a in known]
    assert result.error_rate == pytest.approx(1 - sk.accuracy_score(Y_TEST, guesses))
    assert result.confusion == sk.confusion_matrix(Y_TEST, guesses).tolist()
    recalls = sk.recall_score(Y_TEST, guesses, average=None)
    assert [1 - rates.error_rate for rates in result.per_class.values()] == pytest.approx(recalls)
    assert result.false_reject_rate == np.mean([a.status == "novel" for a in known])
    assert result.ambiguous_rate == np.mean([a.status == "ambiguous" for a in known]) > 0
    [found] = result.novel
    wanted = by_scikit_learn([a.novelty for a in known], [a.novelty for a in novel])
    assert (found.auroc, found.fpr_at_95_tpr) == pytest.approx(wanted)
    assert (found.name, found.rejected) == (
        "clothes",
        np.mean([a.status == "novel" for a in novel]),
    )


def test_classes_come_from_the_model_and_odd_files_are_named(bundled, tmp_path):
    data = class_folders(tmp_path / "data", {"7": (7, 9), "3": (3, 5)})
    write(data / "shoes/a.png", X_CLOTHES[0])
    broken, seen = write(data / "7/broken.png", b"no"), write(data / "5/seen.png", X_TRAIN[0])
    result = evaluate(bundled, data)
    assert {name: r.count for name, r in result.per_class.items()} == {"3": 5, "5": 1, "7": 9}
    assert result.error_rate < 0.1
    assert [(found.name, found.rejected) for found in result.novel] == [("unseen", 1)]
    assert (result.unreadable, result.training_images) == ([str(broken)], [str(seen)])


def test_data_of_other_classes_is_an_error(bundled, tmp_path):
    with pytest.raises(LvqError, match="--novel"):
        evaluate(bundled, class_folders(tmp_path, {"cat": (0, 2), "dog": (1, 2)}))
