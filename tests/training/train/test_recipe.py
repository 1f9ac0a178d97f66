import pytest

from steadygaze.errors import ParameterError
from steadygaze_training.choices import BUILT_IN
from steadygaze_training.train.recipe import Recipe
from steadygaze_training.train.schedule import learning_rate


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "recipe.toml").write_bytes(text.encode(encoding))
    return Recipe.load(str(tmp_path / "recipe.toml"))


def test_the_built_in_recipes_load_and_cifar10_has_the_shipped_networks(shipped):
    recipes = {name: Recipe.load(name) for name in BUILT_IN}
    assert recipes.keys() == {"cifar10", "paper", "imagenet100", "finetune", "small"}
    assert str(recipes["cifar10"].sentinel.network) == shipped.manifest.sentinel.architecture
    assert f"{recipes['cifar10'].members.network} with FPAS" == shipped.manifest.members[0].architecture
    assert (len(set(recipes["imagenet100"].data.classes)), recipes["imagenet100"].input.size) == (100, 224)


def test_the_paper_recipe_has_the_papers_settings():
    recipe = Recipe.load("paper")
    rates = [learning_rate(recipe.members, 10 * epoch, steps_per_epoch=10) for epoch in range(5)]
    assert rates == pytest.approx([0.01, 0.01, 0.001, 0.001, 0.0001])
    assert (recipe.members.epochs, recipe.members.weight_decay, recipe.members.network.dropout) == (20, 1e-4, 0.3)
    assert (recipe.adversary.steps, recipe.adversary.max_norm, recipe.members.attention_loss) == (10, 1, 0.01)


def test_a_file_changes_only_what_it_names_even_as_notepad_saves_it(tmp_path):
    recipe = load(tmp_path, 'extends = "finetune"\r\n[members]\r\nnetwork.name = "resnet50.a1_in1k"\r\n', "utf-8-sig")
    expected = Recipe.load("finetune").model_dump()
    expected["members"]["network"]["name"] = "resnet50.a1_in1k"
    assert recipe.model_dump() == expected


def test_epochs_sets_the_members_and_caps_the_other_stages():
    short, long = Recipe.load("paper", epochs=2), Recipe.load("finetune", epochs=50)
    assert (short.sentinel.epochs, short.members.pretraining.epochs, short.members.epochs) == (2, 2, 2)
    assert (long.sentinel.epochs, long.members.epochs) == (2, 50)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('extends = "cifar10"\nmembers.epoch = 3', "members.epoch: Extra inputs"),
        ('extends = "cifar10"\nsentinel.learning_rate = -1', "sentinel.learning_rate: Input should be greater"),
        ('extends = "cifar10"\nmembers.network.anl = true', "leave fpas and anl out"),
        ('extends = "finetune"\nmembers.network.name = "hf-hub:some/one"', "should match pattern"),
        ('extends = "cifar10"\nmembers.lineup = [{ method = "adaad" }]', "needs members.teacher"),
        ('extends = "mine"', "not one of cifar10"),
        ("epochs: 3", "not TOML"),
        ("", "input: Field required"),
    ],
)
def test_a_wrong_recipe_names_its_fault(tmp_path, text, cause):
    with pytest.raises(ParameterError, match=cause):
        load(tmp_path, text)
