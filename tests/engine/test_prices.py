"""The built-in price table, and tables that replace it."""

import pytest

from blockhaul import UsageError
from blockhaul.engine.prices import BUILT_IN, GB, default_prices, read_prices
from blockhaul.stores.classes import CLASSES, INTELLIGENT_TIERING

TABLE = BUILT_IN.read_text()


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "prices.toml").write_bytes(content)
        return read_prices(tmp_path / "prices.toml")

    return read


def test_the_built_in_table_agrees_with_what_prunes_and_restores_know_of_each_class():
    for name, known in CLASSES.items():
        prices = default_prices().of(name)
        assert prices.minimum_days == known.minimum_days
        assert set(prices.tiers) == set(known.tiers) or name == INTELLIGENT_TIERING


@pytest.mark.parametrize(
    ("gb", "price"),
    [
        (100, 2.30),
        (51_200, 1177.60),
        (51_300, 1179.80),
        (1_048_576, 1177.60 + 10137.60 + 11268.096),
    ],
)
def test_a_discount_applies_only_past_its_step(gb, price):
    assert default_prices().of(None).month(gb * GB) == pytest.approx(price)


def test_thawing_is_billed_by_size_by_pack_and_for_the_copy():
    price = default_prices().thawing("DEEP_ARCHIVE", "Bulk", 32_000, 1000 * GB, 3)
    assert price == pytest.approx(2.50 + 0.80 + 2.30)
    assert default_prices().thawing("DEEP_ARCHIVE", "expedited", 1, GB, 3) is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_table_from_any_editor_reads_the_same(read, encoding, newline):
    assert read(TABLE.replace("\n", newline).encode(encoding)) == default_prices()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("egress-per-gb", "Object_field", "at the top, there is an unknown key `Object_field`"),
        ("gb-month = 0.0125", "gb-moth = 1", "STANDARD_IA, there is an unknown key `gb-moth`"),
        ("thaw.bulk", "thaw.slow", "at classes.GLACIER.thaw, there is an unknown key `slow`"),
        ("gb-month = 0.0125", "", "at classes.STANDARD_IA, there is no key `gb-month`"),
        ("past-gb = 51200,", "", "at classes.STANDARD.discounts[0], there is no key `past-gb`"),
        *(
            ("0.0125", value, "at classes.STANDARD_IA.gb-month, expected a number")
            for value in ("-1", "nan", "inf", "'1'", "true")
        ),
        ("0.0125", "0,0125", "not valid TOML"),
        ("2026-05-01", "'May'", "at date, expected a date such as"),
        ("[classes.STANDARD]", "[classes.standard]", "it has no [classes.STANDARD]"),
        ("[classes.STANDARD]", "classes.X = 3\n[classes.STANDARD]", "classes.X, expected a table"),
    ],
)
def test_a_slip_is_named_with_its_place(read, old, new, message):
    with pytest.raises(UsageError) as refusal:
        read(TABLE.replace(old, new, 1).encode())
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(b"", "no key `date`", id="empty"),
        pytest.param(TABLE.encode("utf-16"), "not UTF-8", id="UTF-16"),
        pytest.param(b"#" * (2 << 20), "larger than 1 MiB", id="large"),
        pytest.param(b"a = " + b"[" * 5000, "not valid TOML", id="deep"),
    ],
)
def test_what_is_no_table_is_refused(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


@pytest.mark.parametrize("name", ["missing", "."])
def test_a_path_that_cannot_be_read_is_refused(tmp_path, name):
    with pytest.raises(UsageError, match="cannot read"):
        read_prices(tmp_path / name)
