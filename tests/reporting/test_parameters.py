import os
import subprocess
import sys

import pytest

from fewbits.reporting import parameters as p
from fewbits.runner import catalogue, cli

SUITE = catalogue.all_notebooks()


def planned(names, *overrides, profile="default"):
    base = catalogue.read_parameter_file(catalogue.profiles()[profile])
    return {notebook.name: values for notebook, values in catalogue.notebook_runs(names, base, overrides, SUITE)}


@pytest.mark.parametrize("typed", [4096, "4096", " 4096 ", "4.096e3", 4096.0, "4_096"])
def test_whole_numbers_as_people_type_them(typed):
    assert p.whole(1, 5000).read(typed) == 4096


@pytest.mark.parametrize("typed", [True, None, "off", 1.5, "4,096", "4.000", "nan", "inf", "1e999999", [1], 0, 5001])
def test_other_things_are_not_whole_numbers(typed):
    with pytest.raises(p.ParameterError, match="size must be a whole number from 1 to 5000"):
        p.check({"size": typed}, size=p.whole(1, 5000))


@pytest.mark.parametrize("typed", [[32, 16], "[16,32]", "16, 32", "16 32", "(16, 32, 32)", ["16", "3.2e1"]])
def test_lists_as_people_type_them(typed):
    assert p.increasing(p.whole(1, 99), "").read(typed) == [16, 32]


@pytest.mark.parametrize(
    "typed",
    [
        "32,768",
        "16,384,32,768",
        "128, 32,768",
        "[128, 32,768]",
        "[4,096]",
        "32\u202f768",
        (32, 768),
        "1,048,576",
        "0,05",
    ],
)
def test_a_comma_that_may_be_part_of_a_number_is_refused(typed):
    with pytest.raises(p.ParameterError, match="Write numbers without"):
        p.check({"depths": typed}, depths=p.increasing(p.number(0, 2**21), ""))


@pytest.mark.parametrize("typed", ["[32,768]", "32, 768", "32 768", [32, 768], "32,768,1024", "32,768,0.5"])
def test_a_list_that_has_one_reading_is_taken(typed):
    assert {32, 768} <= set(p.increasing(p.number(0, 2**21), "").read(typed))


@pytest.mark.parametrize("rule", [p.CACHE, p.MODEL, p.TENSORS, p.TEXT])
def test_a_word_for_nothing_is_never_taken_for_a_path(rule):
    assert rule.read("./None") == "./None"
    for word in ("off", "False", "null", " None "):
        if word == " None " and "'none'" in rule.expected:
            assert rule.read(word) == "none"
        else:
            with pytest.raises(ValueError, match=r"write \./"):
                rule.read(word)


@pytest.mark.parametrize("typed", [[], "[]", "none", " None "])
def test_a_list_may_be_empty_only_if_its_rule_says_so(typed):
    assert p.increasing(p.whole(1, 99), "", fewest=0).read(typed) == []
    with pytest.raises(p.ParameterError, match="of 1 to 32 items"):
        p.check({"widths": typed}, widths=p.increasing(p.whole(1, 99), ""))


@pytest.mark.parametrize(
    "name", ["04_accumulators", "accumulators", "4", "04", "Accumulators", "04_accumulators.ipynb"]
)
def test_a_notebook_answers_with_or_without_its_number(name):
    assert list(planned([name])) == ["04_accumulators"]


def test_a_parameter_reaches_the_notebooks_that_have_it_and_later_ones_win():
    values = planned(["1", "3"], {"seed": "1", "requantization": {"seed": "2"}}, {"draws": "1e1"}, profile="smoke")
    assert (values["01_formats"]["seed"], values["03_requantization"]["seed"]) == (1, 2)
    assert values["03_requantization"]["draws"] == 10
    assert "draws" not in values["01_formats"]


@pytest.mark.parametrize("profile", catalogue.profiles())
def test_profiles_hold_only_valid_parameters(profile):
    as_override = catalogue.read_parameter_file(catalogue.profiles()[profile])
    assert planned([], as_override) == planned([], profile=profile)


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbfSeed: 1e3\r\nformats:\r\n\tSIZE: 64  \r\n",
        "seed:\u00a01000\nformats: {size: '64'}".encode("utf-16"),
        b'{"seed": 1000.0, "size": 64}',
        b"seed: 1000\nsize: 64\nformats:\n  # repeats: 3\n03_requantization:\n",
        b'{"seed": 1000, "size": 64, "formats": null}',
    ],
)
def test_parameter_files_as_people_save_them(tmp_path, saved):
    (tmp_path / "run.yaml").write_bytes(saved)
    values = catalogue.read_parameter_file(tmp_path / "run.yaml")
    assert planned(["formats"], values) == {"01_formats": {"seed": 1000, "size": 64}}


@pytest.mark.parametrize(
    ("arguments", "file", "message"),
    [
        (["formts"], "", "Did you mean '01_formats'"),
        (["-p", "sede", "1"], "", "Did you mean 'seed'"),
        (["formats", "-p", "draws", "4"], "", "Unknown parameter 'draws'"),
        (["-p", "seed", "many"], "", "seed must be a whole number"),
        (["-p", "depths", "[128,100]"], "", "depths must be a list"),
        (["-p", "depths", "32,768"], "", "can be read in two ways"),
        ([], "depths: 32,768", "can be read in two ways"),
        ([], "depths: [128, 32,768]", "can be read in two ways"),
        (["-p", "arms", "nvfp4-2d wgrad.rotaton=none"], "", "Did you mean 'rotation'"),
        (["-p", "size", "1e9"], "", "from 64 to 4096"),
        ([], "formats:\n  repets: 3", "Did you mean 'repeats'"),
        ([], "seed: 1\nSEED: 2", "given twice"),
        ([], "requantization:\n  draws: 4\n03_requantization:\n  seed: 1", "03_requantization is given twice"),
        ([], '{"model": null}', "model is null"),
        ([], "requantization:\n  text: ~", "text is null"),
        ([], "formts:\n  # seed: 1", "Unknown parameter 'formts'"),
        ([], "seed = 1", "lines like `seed: 1`"),
        ([], "seed: [1", "Cannot read the parameters"),
        ([], "seed: {a: 1}", "seed must be a whole number"),
        (["--sweep", "seed"], "", "with a parameter and its values"),
        (["--sweep", "seed", "1", "two"], "", "seed must be a whole number"),
        (["--sweep", "sede", "1", "2"], "", "Did you mean 'seed'"),
        (["-p", "seed", "1", "--sweep", "seed", "2", "3"], "", "given twice"),
        (["-f", "absent.yaml"], "", "no file 'absent.yaml'"),
    ],
)
def test_bad_requests_are_refused_before_anything_is_written(tmp_path, capsys, arguments, file, message):
    (tmp_path / "run.yaml").write_text(file)
    assert cli.main(["run", *arguments, "-f", str(tmp_path / "run.yaml"), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_list_shows_every_question(capsys):
    assert cli.main(["list"]) == 0
    listing = capsys.readouterr().out
    assert all(notebook.name in listing and notebook.question in listing for notebook in SUITE)


def test_a_quoted_null_is_text(tmp_path):
    (tmp_path / "run.json").write_text('{"model": "null"}')
    assert catalogue.read_parameter_file(tmp_path / "run.json") == {"model": "null"}


def test_list_says_nothing_when_its_reader_has_gone():
    reading, writing = os.pipe()
    os.close(reading)
    process = subprocess.run([sys.executable, "-m", "fewbits", "list"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (process.returncode, process.stderr) == (141, b"")


def test_a_wrong_name_in_a_list_gets_the_nearest_right_one():
    with pytest.raises(p.ParameterError, match="Did you mean 'Q5_K'"):
        p.check({"types": "q4_0, q5k"}, types=p.names("types", p.one_of("Q4_0", "Q5_K"), ["Q4_0", "Q5_K"]))


def test_only_the_default_profile_leaves_the_benchmark_out():
    for profile in catalogue.profiles():
        left_out = {notebook.name for notebook in SUITE} - set(catalogue.usual_names(profile, SUITE))
        assert left_out == ({"10_speed"} & {notebook.name for notebook in SUITE} if profile == "default" else set())


def test_no_parameter_could_be_taken_for_a_notebooks_section():
    assert not [name for one in SUITE for name in one.defaults for other in SUITE if other.answers_to(name)]
