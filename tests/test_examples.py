"""Each example learns a little from real input, and reads files as people save them."""

import codecs
import importlib
from pathlib import Path

import pytest
import torch

pytest.importorskip("conllu")
pytest.importorskip("typer")

TREEBANK = """\
# text = Gosto do café
1\tGosto\tgostar\tVERB\t_\t_\t0\troot\t_\t_
2-3\tdo\t_\t_\t_\t_\t_\t_\t_\t_
2\tde\tde\tADP\t_\t_\t4\tcase\t_\t_
3\to\to\tDET\t_\t_\t4\tdet\t_\t_
4\tcafé\tcafé\tNOUN\t_\t_\t1\tobl\t_\t_

1\tEu\teu\tPRON\t_\t_\t2\tnsubj\t_\t_
1.1\tgosto\tgostar\tVERB\t_\t_\t_\t_\t0:root\t_
2\ttambém\ttambém\tADV\t_\t_\t0\troot\t_\t_

"""
SENTENCES = [
    [("Gosto", "VERB", 0, "root"), ("de", "ADP", 4, "case"), ("o", "DET", 4, "det"), ("café", "NOUN", 1, "obl")],
    [("Eu", "PRON", 2, "nsubj"), ("também", "ADV", 0, "root")],
]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "examples")
    return importlib.import_module


@pytest.mark.parametrize(
    "data",
    [
        TREEBANK.encode(),
        TREEBANK.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + TREEBANK.encode(),
        TREEBANK.rstrip().encode(),
        codecs.BOM_UTF8 + TREEBANK.partition("\n")[2].rstrip().replace("\n", "\r\n").encode(),
    ],
    ids=["plain", "CRLF", "byte-order mark", "no final blank line", "all at once"],
)
def test_a_treebank_gives_the_same_trees_however_it_was_saved(example, tmp_path, data):
    (tmp_path / "trees.conllu").write_bytes(data)
    assert example("corpus").read_sentences(tmp_path / "trees.conllu") == SENTENCES


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"", "too few"),
        (b"Some prose.\n", "not CoNLL-U"),
        (TREEBANK.encode("latin-1"), "UTF-8"),
        (TREEBANK.replace("\n\n", "\n", 1).encode(), "blank line"),
        (TREEBANK.replace("2\tnsubj", "_\tnsubj").encode(), "sentence 2 has a word with no HEAD"),
        (TREEBANK.replace("2\tnsubj", "9\tnsubj").encode(), "sentence 2 is not a tree"),
    ],
    ids=range(6),
)
def test_a_bad_treebank_is_refused_with_the_reason(example, tmp_path, data, expected):
    (tmp_path / "trees.conllu").write_bytes(data)
    with pytest.raises(SystemExit, match=expected):
        example("tree_relations").main([str(tmp_path / "trees.conllu")])


def test_the_baseline_falls_back_on_the_most_frequent_label(example):
    seen = [("a", "X"), ("b", "Y"), ("b", "Y"), ("b", "X"), ("c", "Y")]
    assert example("corpus").most_frequent_accuracy(seen, [("a", "X"), ("b", "X"), ("new", "Y"), ("c", "Y")]) == 0.75


def test_the_tree_labeller_follows_plain_pytorch_and_beats_the_baseline(example):
    results = example("tree_relations").main(["--limit", "100", "--steps", "40", "--hidden", "32", "--compare"])
    assert results["gap"] < 1e-3 and results["accuracy"] > results["baseline"] + 0.2


def test_the_tagger_learns_from_a_file(example, tmp_path):
    (tmp_path / "trees.conllu").write_text(TREEBANK * 10, encoding="utf-8")
    assert example("tagger").main([str(tmp_path / "trees.conllu"), "--steps", "30", "--hidden", "32"])["accuracy"] == 1


def test_the_crf_tagger_learns_and_finds_the_best_path(example, tmp_path):
    (tmp_path / "trees.conllu").write_text(TREEBANK * 10, encoding="utf-8")
    script = example("crf_tagger")
    assert script.main([str(tmp_path / "trees.conllu"), "--steps", "30", "--hidden", "32"])["accuracy"] == 1
    model = script.CRFTagger(example("corpus").read_sentences(tmp_path / "trees.conllu"), 32, "auto")
    chain, scores, lengths = model.crf.cells[0], torch.randn(4, 2, len(model.tagger.tags)), [4, 2]
    for parameter in chain.parameters():
        torch.nn.init.normal_(parameter)
    found = model.decode(scores, torch.arange(4)[:, None] < torch.tensor(lengths))
    for row, length in enumerate(lengths):
        paths = torch.cartesian_prod(*[torch.arange(scores.shape[2])] * length)
        moves = chain.start[paths[:, 0]] + chain.transitions[paths[:, :-1], paths[:, 1:]].sum(1)
        totals = scores[torch.arange(length), row, paths].sum(1) + moves + chain.end[paths[:, -1]]
        assert torch.equal(found[:length, row], paths[totals.argmax()])


def test_the_echo_is_found_from_two_files(example, tmp_path):
    echo, (dry, wet, out) = example("echo"), (tmp_path / f"{name}.wav" for name in ("dry", "wet", "out"))
    sound, rate = echo.plucks(0.5)
    echo.write_wav(dry, sound, rate)
    echo.write_wav(wet, echo.Echo(700.4, 0.5, 0.2, "auto")(sound).detach(), rate)
    found = echo.main([str(dry), "--wet", str(wet), "--out", str(out)])
    assert found == pytest.approx({"delay": 700.4, "gain": 0.5, "damping": 0.2}, abs=0.03)
    torch.testing.assert_close(echo.read_wav(out, 1), echo.read_wav(wet, 1), atol=0.01, rtol=0)
    dry.write_text("Some prose.")
    with pytest.raises(SystemExit, match="PCM WAV"):
        echo.main([str(dry)])


def test_the_character_model_beats_character_frequencies(example):
    results = example("char_model").main(["--steps", "60", "--hidden", "32"])
    assert results["bits"] < results["baseline"] - 0.2


def test_the_attention_decoder_learns_and_draws_its_alignment(example, tmp_path):
    pytest.importorskip("matplotlib")
    picture = tmp_path / "new" / "alignment.png"
    results = example("attention_decoder").main(["--steps", "40", "--hidden", "32", "--plot", str(picture)])
    assert results["last_loss"] < 0.8 * results["first_loss"]
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_greedy_decoding_is_teacher_forcing_with_the_decoders_own_letters(example):
    model, sources = example("attention_decoder").Rewriter(32, "auto"), ["May 1987", "Friday, 6 March 1987"]
    zeros = torch.zeros(2, 6, dtype=torch.int64)
    greedy, _ = model(sources, given=zeros + 3, forced=zeros)
    own = torch.cat([zeros[:, :1], greedy.argmax(-1)[:, :-1]], 1)
    torch.testing.assert_close(model(sources, given=own, forced=zeros + 1)[0], greedy)
    assert not torch.allclose(model(sources, given=(own + 1) % 12, forced=zeros + 1)[0], greedy)


def test_the_delta_rule_recalls_more_than_an_lstm(example):
    results = example("associative_recall").main(["--steps", "200", "--hidden", "32", "--pairs", "4"])
    assert results["gated_delta"] > results["lstm"] + 0.2


@pytest.mark.filterwarnings("error:fuse is")
def test_the_spiking_network_learns_patterns_from_their_timing(example):
    results = example("spiking_classifier").main(["--steps", "80", "--hidden", "32"])
    assert results["accuracy"] > 0.35 and 0 < results["rate"] < 0.5


@pytest.mark.filterwarnings("error:fuse is")
def test_the_pendulums_constants_are_found(example):
    results = example("pendulum").main(["--steps", "100"])
    assert results["gravity"] == pytest.approx(9.81, abs=0.05) and results["error"] < 0.05


def test_the_demo_compiles_trains_and_times_both_cells(example, tmp_path, capsys):
    example("demo").main(["--tiny", "--steps", "2", "-o", str(tmp_path)])
    printed = capsys.readouterr().out
    assert printed.count("times cellgen's") == 4 and printed.count("held out") == 2
    assert all((tmp_path / name / "__init__.py").exists() for name in ("ln_lstm", "tree_lstm"))


def test_mamba_learns_with_its_scan_replaced_and_agrees_with_the_original(example):
    pytest.importorskip("transformers", "5.27")
    results = example("mamba_scan").main(["--steps", "10", "--hidden", "16"])
    assert results["loss"] == pytest.approx(results["their loss"], rel=1e-4)
    assert results["loss"] < results["chance"]
