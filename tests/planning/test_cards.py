from pretrain_engine.config.sizing import peak_tflops


def test_peak_is_known_only_for_known_cards():
    cards = (
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H100 PCIe",
        "NVIDIA A100-SXM4-80GB",
        "NVIDIA RTX A1000 Laptop",
        "CPU",
    )
    assert [peak_tflops(card) for card in cards] == [989, 756, 312, None, None]
