"""Label tables as sites really have them."""

import json

import pytest

from neurofed_common.errors import NeuroFedError
from neurofed_node.datasets.bids import Scan
from neurofed_node.datasets.codings import Classes
from neurofed_node.datasets.labels import LabelTables
from neurofed_node.settings import parse_labels

CLEAN = "participant_id\tage\tcity\nsub-001\t34.5\tZürich\nsub-002\t61\tGent\nsub-010\t47.25\tLiège\n"
AGES = {"sub-001": 34.5, "sub-002": 61, "sub-010": 47.25}


@pytest.fixture
def read(tmp_path):
    def read(participants, scans=tuple(AGES), label="age", files=None, classes=None, **codes):
        for name, content in {"participants.tsv": participants, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        listed = [Scan(*scan.split()) for scan in scans]
        (source,) = parse_labels(label, **codes)
        labels = LabelTables(tmp_path, listed).read(source, listed, classes and Classes(source, classes))
        read.notes = {str(scan): note for scan, note in labels.notes.items()}
        return {str(scan): outcome for scan, outcome in (labels.values | labels.skipped).items()}

    return read


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\t", ","),
        CLEAN.replace("\t", ";").replace(".", ","),
        CLEAN.replace("\t", ",").replace("34.5", '"34,5"').replace("47.25", '"47,25"'),
        CLEAN.replace("\t", " \t ").replace("\n", "\t\n\n\t\t\n"),
        "Our cohort, 2026\n\n" + CLEAN,
        CLEAN.replace("age", "AGE").replace("participant_id", "Participant ID"),
        CLEAN.replace("sub-", ""),
        CLEAN.replace("sub-00", "").replace("sub-0", ""),
        CLEAN + "sub-001\t34.5\tZürich\nsub-999\t20\tnot scanned\n",
    ],
)
def test_a_table_saved_another_way_gives_the_same_labels(read, saved):
    assert read(saved) == AGES


def test_a_missing_column_names_the_ones_there_and_the_alias_that_works(read):
    table = CLEAN.replace("age", "SDMT_total")
    with pytest.raises(
        NeuroFedError, match=r'(?s)no column "sdmt" \(it has: SDMT_total, city\).*--labels sdmt=SDMT_total'
    ):
        read(table, label="sdmt")
    assert read(table, label="sdmt=SDMT_total") == AGES


@pytest.mark.parametrize(
    ("cell", "outcome"),
    [
        *((missing, "it has no age") for missing in ("n/a", "NA", "NaN", "")),
        ("89+", 89),
        ("20-25", 22.5),
        ("XX", '"XX" is not a number'),
        ("inf", '"inf" is not a number'),
        ("6\t1\textra", "its row in participants.tsv has 5 cells, and the header 3"),
        ("1975", "1975 is not an age in years"),
    ],
)
def test_one_odd_cell_affects_one_person(read, cell, outcome):
    assert read(CLEAN.replace("61", cell)) == AGES | {"sub-002": outcome}
    assert list(read.notes) == ([] if isinstance(outcome, str) else ["sub-002"])


@pytest.mark.parametrize("code", [-9999, 999, -1, -888, 9998])
def test_a_code_for_missing_is_refused_until_the_site_says_what_it_is(read, code):
    table = CLEAN.replace("61", str(code))
    with pytest.raises(NeuroFedError, match=f"--missing-values={code}"):
        read(table)
    assert read(table, missing_values=[code])["sub-002"] == "it has no age"
    assert read(table, real_values=[code])["sub-002"] == code


def test_a_usual_code_among_like_values_is_a_value(read):
    assert read("participant_id\tage\n1\t85\n2\t99\n10\t115\n")["sub-002"] == 99


def test_commas_are_read_from_the_whole_column_or_refused(read):
    def volumes(*cells):
        table = "participant_id;volume\n" + "".join(
            f"{person};{cell}\n" for person, cell in zip(AGES, cells, strict=True)
        )
        return list(read(table, label="volume").values())

    assert volumes("1,234", "2,5", "1.000,5") == [1.234, 2.5, 1000.5]
    assert volumes("1.234", "1,234,567", "1,000.5") == [1.234, 1234567, 1000.5]
    assert volumes("34,5", "22.1", "3") == [34.5, 22.1, 3]
    for unclear in (("1,234", "2", "3"), ("1,234", "2.5", "3"), ("34,5", "34.125", "22.1")):
        with pytest.raises(NeuroFedError, match="decimals or thousands"):
            volumes(*unclear)


def test_a_short_row_is_skipped_only_where_another_number_could_have_slid_in(read):
    assert read(CLEAN.replace("\tGent", "")) == AGES
    slid = read("participant_id\tsex\tage\tiq\nsub-001\tF\t30\t100\nsub-002\t45\t110\n")
    assert (slid["sub-001"], slid["sub-002"]) == (30, "its row in participants.tsv has 3 cells, and the header 4")


def test_only_a_persons_own_age_is_converted_and_only_from_known_units(read):
    weeks = {"participants.json": json.dumps({"gestational_age": {"Units": "weeks"}, "age": {"Units": "m"}})}
    assert read(CLEAN.replace("age", "gestational_age"), label="gestational_age", files=weeks) == AGES
    with pytest.raises(NeuroFedError, match="Write years, months"):
        read(CLEAN, files=weeks)


def test_ids_that_could_mean_two_people_are_refused(read):
    with pytest.raises(NeuroFedError, match="sub-001 or sub-01"):
        read("participant_id\tage\n1\t30\n", scans=["sub-01", "sub-001"])
    assert read("participant_id\tage\n01\t30\n001\t40\n", scans=["sub-01", "sub-001"]) == {"sub-01": 30, "sub-001": 40}


def test_rows_that_disagree_are_skipped_with_both_values(read):
    assert read(CLEAN + "sub-002\t16\tGent\n")["sub-002"] == "its rows disagree on age: 16 and 61"


def test_a_stray_quote_does_not_swallow_people(read):
    with pytest.raises(NeuroFedError, match="quotation mark"):
        read(CLEAN.replace("Zürich", '"Zürich'))


def test_age_in_months_becomes_years(read):
    assert read(CLEAN, files={"participants.json": json.dumps({"age": {"Units": "months"}})})["sub-002"] == 61 / 12


def test_each_scan_gets_its_own_sessions_value_from_the_most_specific_table(read):
    files = {
        "sub-001/sub-001_sessions.tsv": "session_id\tage\nses-1\t35\nses-2\t37\nses-3\tn/a\n",
        "phenotype/visit.tsv": "participant_id\tage\nsub-002\t62\nsub-010\tn/a\n",
    }
    scans = ["sub-001 ses-1", "sub-001 ses-2", "sub-001 ses-3", "sub-002 ses-1", "sub-010"]
    assert list(map(read(CLEAN, scans, files=files).get, scans)) == [35, 37, "it has no age", 62, 47.25]


def test_participants_may_have_a_row_for_each_session(read):
    table = "participant_id\tsession_id\tage\nsub-001\t1\t30\nsub-001\tses-02\t32\n"
    scans = ["sub-001 ses-01", "sub-001 ses-02", "sub-001 ses-03"]
    assert list(map(read(table, scans).get, scans)) == [30, 32, "it has no age"]


def coded(read, cells, classes=(("female",), ("male",)), **how):
    table = "participant_id\tsex\n" + "".join(f"{index}\t{cell}\n" for index, cell in enumerate(cells))
    scans = [f"sub-{index}" for index in range(len(cells))]
    return list(map(read(table, scans, label="sex", classes=classes, **how).get, scans))


@pytest.mark.parametrize("cells", [("F", "M"), ("f", "m"), ("female", "MALE"), ("Woman", " male ")])
def test_every_sites_spelling_of_a_class_gets_one_coding(read, cells):
    assert coded(read, cells) == coded(read, cells, [("F",), ("M",)]) == [0, 1]


def test_codes_for_classes_come_from_the_sidecar_or_the_plan(read):
    assert coded(read, ["2", "1.0"], [("female", "2"), ("male", "1")]) == [0, 1]
    with pytest.raises(NeuroFedError, match=r"has the values 1, 2, and the classes are female, male.*female\|1"):
        coded(read, ["2", "1"])
    levels = {"participants.json": json.dumps({"sex": {"Levels": {"1": "Female", "2": "Male"}}})}
    assert coded(read, ["2", "1"], [("female", "2"), ("male", "1")], files=levels) == [1, 0]


def test_none_is_a_class_when_the_plan_says_so_and_numbers_match_however_they_are_written(read):
    assert coded(read, ["none", "-", "n/a"], [("None",), ("-",)]) == [0, 1, "it has no sex"]
    assert coded(read, ["1,5", "1.50", "03", "3.0"], [("1.5",), ("3",)]) == [0, 0, 1, 1]


def test_words_without_classes_and_ids_that_match_nothing_name_their_cause(read):
    with pytest.raises(NeuroFedError, match=r"holds no numbers, but Gent, Liège, Zürich.*`classes`"):
        read(CLEAN, label="city")
    assert read(CLEAN.replace("sub-002", "P02"))["sub-002"] == "it has no age, since no row has its ID"


def test_one_mistyped_class_skips_one_person_and_another_spelling_stops_the_site(read):
    assert coded(read, ["F", "M", "X"]) == [0, 1, '"X" is not female or male']
    with pytest.raises(NeuroFedError, match="has the values F, M, W"):
        coded(read, ["F", "M", "W", "W"])
