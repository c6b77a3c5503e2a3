from stallwatch import metrics
from stallwatch.text.metrics_writer import MetricsWriter


def series(writer, metric, samples):
    return [line for line in writer.render([metric.read(samples)]).decode().splitlines() if not line.startswith("#")]


def test_kept_text_is_not_shown_once_a_value_or_a_node_differs():
    writer, up = MetricsWriter(), metrics.EXPORTER_UP
    for _ in range(2):
        assert series(writer, up, [(("n1",), True)]) == [f'{up.name}{{node="n1"}} 1.0']
    assert series(writer, up, [(("n1",), False)]) == [f'{up.name}{{node="n1"}} 0.0']
    assert series(writer, up, [(("n2",), False)]) == [f'{up.name}{{node="n2"}} 0.0']
    assert series(writer, up, []) == []
