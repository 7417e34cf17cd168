import pytest

from broker.errors import SetupError
from broker.ops.reload import load_runtime
from broker.starter import PRESETS, write_starter


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-openai-key")
    write_starter(tmp_path, PRESETS["openai"])
    return tmp_path / "config" / "broker.yaml"


@pytest.mark.parametrize("preset", PRESETS.values(), ids=PRESETS)
def test_each_starter_loads_with_a_price(tmp_path, monkeypatch, preset):
    monkeypatch.setenv(preset.key_variable or "UNUSED", "made-up-key")
    write_starter(tmp_path, preset)
    model = load_runtime(tmp_path / "config" / "broker.yaml").models["fast"]
    assert (model.provider_name, model.info.provider_name) == (preset.name, preset.model)
    assert (model.min_cost > 0) == bool(preset.key_variable)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("limit_usd", "limit", "budgets.company.limit: unknown key"),
        ("\nbudgets:", "\nbudget:", "budget: unknown key"),
        ("\nlimits:", "\nbudgets: {}\nlimits:", 'duplicate key "budgets"'),
        ("gpt-6.1-terra", "gpt-6.1-terra-mytune", "models.fast.price"),
        ("OPENAI_API_KEY", "NOT_SET_ANYWHERE", "environment variable NOT_SET_ANYWHERE"),
        ("provider: openai", "provider: opeani", "Did you mean 'openai'"),
        ("adapter: loop", "adapter: lopo", "Did you mean 'loop'"),
        ("adapter: loop,", "adapter: loop, modle: x,", "executors.loop.modle: unknown key"),
        ("adapter: loop, model: fast", "adapter: mcp, command: [x]", "executors.loop.cost_usd"),
        ("adapter: loop, model: fast", "adapter: claude-code", "model: name a model"),
        ("timezone: UTC", "timezone: Mars/Base", "budgets.company.timezone"),
        ("\nlimits:", "\ncost_centres: {apps: 0042}\nlimits:", "cost_centres.apps: put quotes"),
        ("\nlimits:", "\nrate_limits: {x: {for: 'team:*', tasks_per_minute: 1}}\nlimits:", "rate_limits.x.for"),
        ('for: "*"', "for: *", "put quotes round a value"),
        ("timezone: UTC", "timezone: 2027-13-01", "a date that does not exist"),
    ],
)
def test_a_fault_is_named(config, old, new, named):
    config.write_text(config.read_text().replace(old, new))
    with pytest.raises(SetupError) as error:
        load_runtime(config)
    assert named in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(config, encoding):
    clean = load_runtime(config).config
    config.write_text(config.read_text(), encoding, newline="\r\n")
    assert load_runtime(config).config == clean


def test_an_empty_file_is_not_a_config_without_budgets(config):
    config.write_text("")
    with pytest.raises(SetupError, match="empty"):
        load_runtime(config)


def test_a_key_can_come_from_a_file(config):
    (config.parent / "key").write_text("made-up-file-key\n")
    config.write_text(config.read_text().replace("OPENAI_API_KEY", "file:key"))
    assert load_runtime(config).models["fast"].provider.api_key.get_secret_value() == "made-up-file-key"
