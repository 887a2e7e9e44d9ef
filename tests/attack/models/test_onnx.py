import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import jaxattack as ja
from jaxattack.training.accuracy import accuracy
from jaxsweep.errors import InputError

IMAGES = np.random.default_rng(0).random((3, 7, 6, 3), np.float32)


class Builder:
    """`add("Conv", x, kernel, pads=...)` appends a node; arguments that aren't names become constants."""

    def __init__(self):
        self.nodes, self.constants, self.generator = [], [], np.random.default_rng(0)

    def __call__(self, operation, *inputs, outputs=1, **attributes):
        names = [f"v{len(self.nodes)}_{at}" for at in range(outputs)]
        self.nodes.append(helper.make_node(operation, list(map(self.name, inputs)), names, **attributes))
        return names if outputs > 1 else names[0]

    def name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def random(self, *shape):
        return self.generator.standard_normal(shape) / 2

    def save(self, path, results, shape=("n", 3, 7, 6), opset=18, dtype=onnx.TensorProto.FLOAT, **options):
        scores = self("Concat", *(self("Flatten", result) for result in results), axis=1)
        ends = (
            [helper.make_tensor_value_info("x", dtype, shape)],
            [helper.make_tensor_value_info(scores, 1, None)],
        )
        graph = helper.make_graph(self.nodes, "test", *ends, self.constants)
        onnx.save(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=9),
            path,
            **options,
        )
        return path


def run(path, inputs):
    """onnxruntime's scores, one image at a time."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return np.stack(
        [session.run(None, {session.get_inputs()[0].name: one[None]})[0].ravel() for one in inputs]
    )


def spatial(add):
    def normalised(x):
        return add("BatchNormalization", x, add.random(6), add.random(6), add.random(6), np.arange(1.0, 7))

    x = normalised(add("Conv", "x", add.random(6, 3, 3, 3), add.random(6), pads=[1, 1, 1, 1]))
    shared = add("Conv", x, add.random(6, 1, 3, 2), group=6, auto_pad="SAME_LOWER", strides=[2, 2])
    uneven = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 1, 0, 0], "ceil_mode": 1}
    return [
        *(shared, normalised(shared)),
        add("Conv", x, add.random(4, 3, 2, 2), group=2, dilations=[2, 1], pads=[0, 1, 2, 0]),
        *(add(pool, x, kernel_shape=[2, 2], strides=[2, 2]) for pool in ("MaxPool", "AveragePool")),
        *(add(pool, x, **uneven) for pool in ("MaxPool", "AveragePool")),
        add("AveragePool", x, count_include_pad=1, **uneven),
        *(add(pool, x) for pool in ("GlobalAveragePool", "GlobalMaxPool")),
        add("LRN", x, size=3, alpha=0.1),
        add("InstanceNormalization", x, add.random(6), add.random(6)),
        add(
            "Resize",
            x,
            "",
            [1.0, 1, 2, 1.5],
            nearest_mode="floor",
            coordinate_transformation_mode="asymmetric",
        ),
        add("Resize", x, "", [1.0, 1, 0.6, 2], mode="linear"),
        add(
            "ConvTranspose",
            x,
            add.random(6, 2, 3, 2),
            add.random(4),
            group=2,
            strides=[2, 3],
            pads=[1, 0, 0, 1],
            output_padding=[1, 0],
        ),
        add("ConvTranspose", x, add.random(6, 2, 3, 4), strides=[2, 2], auto_pad="SAME_LOWER"),
    ]


def arithmetic(add):
    x = add("Sub", "x", add.random(3, 1, 1) / 4 + 0.5)
    rows = add("Flatten", x)
    unary = "Relu LeakyRelu Elu Selu Celu Sigmoid HardSigmoid HardSwish"
    unary += " Softplus Softsign Mish Erf Tanh Abs Neg Exp"
    return [
        *(add(operation, x) for operation in unary.split()),
        add("Mul", x, add("Sigmoid", add("ReduceMean", x, [2, 3]))),
        add("PRelu", x, add.random(3, 1, 1)),
        *(
            add("Clip", x, -0.1, 0.2),
            add("Clip", x, "", 0.0),
            add("Pow", x, 2.0),
            add("Max", x, add.random(6), 0.1),
        ),
        add("Where", add("Greater", x, 0.0), x, add.random(7, 1)),
        *(add(reduce, x, [1, -1], keepdims=0) for reduce in ("ReduceSum", "ReduceMax", "ReduceL2")),
        add("ReduceL2", x, noop_with_empty_axes=1),
        add("Gemm", rows, add.random(5, 126), add.random(5), transB=1, alpha=0.5, beta=2.0),
        add("MatMul", x, add.random(6, 2)),
        add("MatMul", x, add("Transpose", x, perm=[0, 1, 3, 2])),
        add(
            "MatMul", rows, add("DequantizeLinear", np.ones((126, 2), np.int8), [0.1, 0.2], np.int8([3, -1]))
        ),
        *(add("Softmax", x, axis=1), add("LogSoftmax", rows), add("LayerNormalization", x, add.random(6))),
    ]


def shaping(add):
    batch = add("Unsqueeze", add("Gather", add("Shape", "x"), 0), [0])
    shuffled = add("Transpose", add("Reshape", "x", [0, 3, 7, 2, 3]), perm=[0, 3, 2, 1, 4])
    return [
        add("Reshape", shuffled, add("Concat", batch, add("Div", [84], [2]), [-1], axis=0)),
        add("Slice", "x", [1, -1], [2**62, -(2**62)], [2, 1], [2, -1]),
        add("Slice", "x", [-20], [-30], [2], [-1]),
        add("Pad", "x", [0, 1, 2, 0, 0, 0, -1, 3], 0.5),
        add("Pad", "x", [1, 2], "", [3], mode="reflect"),
        add("Concat", *add("Split", "x", [1, 2], axis=1, outputs=2)[::-1], axis=1),
        add("Squeeze", add("Gather", "x", [-1], axis=1), [1]),
        *(add("Transpose", "x", perm=order) for order in ([0, 2, 3, 1], [0, 3, 1, 2])),
        add("Add", "x", add("Expand", add("Cast", add("Range", 0, 6, 1), to=1), [7, 1])),
        add("Tile", add("Dropout", add("Identity", "x")), [1, 2, 1, 1]),
    ]


def quantized(add):
    per_channel = [0.01, 0.02, 0.004], np.int8([3, -100, 0])
    levels, scale, zero = add("DynamicQuantizeLinear", add("Sub", "x", 0.3), outputs=3)
    kernel = add.generator.integers(0, 255, (4, 3, 3, 3), np.uint8)
    sums = add("ConvInteger", levels, kernel, zero, np.uint8(120), pads=[1, 1, 1, 1])
    products = add("MatMulInteger", add("Flatten", levels), np.ones((126, 2), np.uint8), zero, np.uint8(3))
    return [
        add("DequantizeLinear", add("QuantizeLinear", "x", *per_channel), *per_channel),
        add("DequantizeLinear", add("QuantizeLinear", "x", 0.003), 0.003),
        *(add("Mul", add("Cast", one, to=1), add("Mul", scale, 1e-3)) for one in (sums, products)),
    ]


@pytest.mark.parametrize(
    ("family", "batch"), [(quantized, "n"), (spatial, "n"), (arithmetic, "n"), (shaping, "n"), (shaping, 1)]
)
def test_operations_equal_onnxruntime(tmp_path, family, batch):
    add = Builder()
    path = add.save(tmp_path / "net.onnx", family(add), (batch, 3, 7, 6))
    model = ja.load_model(path, black_box=False, input_range=1)
    np.testing.assert_allclose(model(IMAGES), run(path, IMAGES.transpose(0, 3, 1, 2)), atol=2e-5)


@pytest.mark.parametrize(
    ("steps", "white"),
    [
        ([], 1),
        ([("Div", 255.0)], 255),
        ([("Sub", 120.0)], 255),
        ([("Sub", 0.45), ("Div", 0.22)], 1),
        ([("Mul", 255.0), ("Sub", 120.0), ("Div", 60.0)], 1),
    ],
)
def test_the_pixels_range_is_read_from_the_graph(tmp_path, steps, white):
    add, x = Builder(), "x"
    for operation, number in steps:
        x = add(operation, x, number)
    path = add.save(tmp_path / "net.onnx", [x], ("n", 7, 6, 3))
    np.testing.assert_allclose(ja.load_model(path)(IMAGES), run(path, IMAGES * white), atol=1e-4)


def test_options_external_weights_and_free_sizes(tmp_path):
    add = Builder()
    x = add("Conv", add("Transpose", "x", perm=[0, 3, 1, 2]), add.random(4, 3, 3, 3))
    external = {"save_as_external_data": True, "location": "net.data", "size_threshold": 0}
    path = add.save(tmp_path / "net.onnx", [add("GlobalAveragePool", x)], (1, "h", "w", "c"), **external)
    options = {"mean": [0.1, 0.2, 0.3], "deviation": 0.5}
    wanted = run(path, (IMAGES - np.float32(options["mean"])) * 2)
    for black_box in (False, True):
        np.testing.assert_allclose(
            ja.load_model(path, black_box=black_box, **options)(IMAGES), wanted, atol=1e-5
        )
    assert jax.tree.structure(ja.load_model(path)) == jax.tree.structure(ja.load_model(path))
    (tmp_path / "net.data").unlink()
    with pytest.raises(InputError, match=r"net\.data"):
        ja.load_model(path)


def test_weights_outside_the_models_folder_are_not_read(tmp_path):
    add = Builder()
    external = {"save_as_external_data": True, "location": "net.data", "size_threshold": 0}
    model = onnx.load(
        add.save(tmp_path / "net.onnx", [add("Mul", "x", add.random(7, 6))], **external),
        load_external_data=False,
    )
    model.graph.initializer[0].external_data[0].value = "../net.data"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/net.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="can't read the weights"):
        ja.load_model(tmp_path / "inner/net.onnx")


def test_what_the_file_does_not_say_is_asked_for(tmp_path):
    with pytest.raises(InputError, match="--layout"):
        ja.load_model(Builder().save(tmp_path / "cube.onnx", ["x"], (1, 3, 3, 3)))
    flat = Builder().save(tmp_path / "flat.onnx", ["x"], ("n", 126))
    with pytest.raises(InputError, match="--layout"):
        ja.load_model(flat)(IMAGES)
    np.testing.assert_array_equal(
        ja.load_model(flat, layout="nchw")(IMAGES), IMAGES.transpose(0, 3, 1, 2).reshape(3, -1)
    )
    for content in (b"", b"not a model", flat.read_bytes()[:40]):
        flat.write_bytes(content)
        with pytest.raises(InputError, match="not an ONNX file"):
            ja.load_model(flat)


def test_a_lacking_operation_is_named_and_runs_as_a_black_box(tmp_path):
    add = Builder()
    path = add.save(tmp_path / "odd.onnx", [add("CumSum", "x", 2)], (2, 3, 7, 6))
    with pytest.raises(InputError, match="lacks CumSum"):
        ja.load_model(path, black_box=False)
    box = ja.load_model(path)
    np.testing.assert_allclose(box(IMAGES), IMAGES.transpose(0, 3, 1, 2).cumsum(2).reshape(3, -1), atol=1e-5)
    with pytest.raises(InputError, match="CumSum"):
        ja.certify(box, IMAGES, [0, 0, 0])
    with pytest.raises(InputError, match="CumSum"):
        ja.attack(jax.random.key(0), box, IMAGES, [0, 0, 0], ja.PGD(epsilon=0.1))


def test_a_softmax_is_seen_through_with_a_fixed_batch(tmp_path):
    add = Builder()
    path = add.save(
        tmp_path / "net.onnx",
        [add("Softmax", add("Mul", add("Flatten", add("Relu", "x")), 500.0))],
        (1, 7, 6, 3),
        11,
    )
    np.testing.assert_allclose(ja.load_model(path).logits(IMAGES), 500 * IMAGES.reshape(3, -1), rtol=1e-6)


def test_public_networks_equal_onnxruntime(shared):
    paths = [*shared.glob("models/*.onnx"), *shared.glob("verification/onnx/*.onnx")]
    assert paths
    for path in paths:
        model = ja.load_model(path, black_box=False)
        images = np.random.default_rng(0).random((2, *model.input_shape), np.float32)
        wanted = run(path, images * 255 if "lenet" in path.name else images.transpose(0, 3, 1, 2))
        np.testing.assert_allclose(model(images), wanted, atol=1e-4, err_msg=path.name)


@pytest.mark.parametrize(("name", "stated"), [("mnist_cnn", 0.9820), ("cifar10_lenet", 0.7488)])
def test_public_networks_score_their_stated_accuracy(shared, name, stated):
    data = ja.load_data(shared / f"data/{name.split('_')[0]}_test.npz")
    assert accuracy(ja.load_model(shared / f"models/{name}.onnx"), *data) == pytest.approx(stated, abs=1e-4)


@pytest.mark.parametrize(
    ("old", "scale", "new"), [(320, 0.7, None), (96, None, 224), (7, None, 21), (30, 1.1, None)]
)
def test_resize_picks_onnxruntimes_rows(tmp_path, old, scale, new):
    add, size = Builder(), ([1.0, 1, scale, 1],) if scale else ("", [1, 1, new, 2])
    results = [
        add("Resize", "x", "", *size, nearest_mode=rounding, coordinate_transformation_mode=mapping)
        for rounding in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
        for mapping in ("asymmetric", "half_pixel", "align_corners")
    ]
    path, image = (
        add.save(tmp_path / "net.onnx", results, (1, 1, old, 2)),
        np.linspace(0, 1, 2 * old, dtype="f"),
    )
    model = ja.load_model(path, black_box=False, layout="nchw")
    np.testing.assert_array_equal(model(image.reshape(1, old, 2, 1)), run(path, image.reshape(1, 1, old, 2)))


@pytest.mark.parametrize("shape", [("n", 3, 7, 6), ("n", 3, "h", "w")])
@pytest.mark.parametrize(
    ("named", "build"),
    [
        ("Resize with mode cubic", lambda add: add("Resize", "x", "", [1.0, 1, 2, 2], mode="cubic")),
        ("Cast with the type float8", lambda add: add("Cast", add("Cast", "x", to=17), to=1)),
        (
            "MaxPool with SAME",
            lambda add: add("MaxPool", "x", kernel_shape=[2, 2], dilations=[2, 2], auto_pad="SAME_UPPER"),
        ),
    ],
)
def test_a_lacking_form_of_a_known_operation_runs_as_a_black_box(tmp_path, shape, named, build):
    add = Builder()
    path = add.save(tmp_path / "net.onnx", [build(add)], shape, 19)
    box = ja.load_model(path)
    assert isinstance(box, ja.BlackBox) and named in box.name
    np.testing.assert_allclose(box(IMAGES), run(path, IMAGES.transpose(0, 3, 1, 2)), atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 42, 1), ("n", 1, 42), (1, 1, 1, 42)])
def test_a_vector_with_axes_of_size_one_is_fed_flat_rows(tmp_path, shape):
    model = ja.load_model(Builder().save(tmp_path / "net.onnx", ["x"], shape))
    np.testing.assert_array_equal(model(IMAGES[..., :1]), IMAGES[..., 0].reshape(3, 42))
    with pytest.raises(InputError, match="rows of 42 numbers, but these images have 36"):
        model(IMAGES[:, :6, :, :1])


def test_external_weights_behind_links_as_in_the_hubs_cache(tmp_path):
    add, blobs, snapshot = Builder(), tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    external = {"save_as_external_data": True, "location": "net.data", "size_threshold": 0}
    results = [add("Mul", "x", add.random(7, 6)), add("Mul", "x", add.random(6))]
    wanted = run(add.save(blobs / "net.onnx", results, **external), IMAGES.transpose(0, 3, 1, 2))
    for number, name in enumerate(("net.onnx", "net.data")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / str(number)))
    for black_box in (False, True):
        model = ja.load_model(snapshot / "net.onnx", black_box=black_box, input_range=1)
        np.testing.assert_allclose(model(IMAGES), wanted, atol=1e-6)


def test_the_mean_is_of_pixels_from_0_to_1_whatever_the_range(tmp_path):
    path = Builder().save(tmp_path / "net.onnx", ["x"], ("n", 7, 6, 3))
    model = ja.load_model(path, input_range=255, mean=0.4, deviation=2)
    np.testing.assert_allclose(model(IMAGES), (255 * IMAGES.reshape(3, -1) - 102) / 2, atol=1e-4)
    with pytest.raises(InputError, match=r"give 0\.4,"):
        ja.load_model(path, input_range=255, mean=102)


@pytest.mark.parametrize("black_box", [False, True])
def test_a_linear_classifier_from_scikit_learn_with_its_zipmap(tmp_path, black_box):
    weights = np.random.default_rng(0).standard_normal((2, 42))
    ml = {"domain": "ai.onnx.ml"}
    linear = {"coefficients": weights.ravel(), "intercepts": [0.5, -1.0], "post_transform": "SOFTMAX"}
    nodes = [
        helper.make_node("Scaler", ["x"], ["scaled"], offset=[0.5], scale=[0.25], **ml),
        helper.make_node(
            "LinearClassifier", ["scaled"], ["label", "raw"], classlabels_ints=[0, 1], **linear, **ml
        ),
        helper.make_node("Normalizer", ["raw"], ["shares"], norm="L1", **ml),
        helper.make_node("ZipMap", ["shares"], ["by_class"], classlabels_int64s=[0, 1], **ml),
    ]
    maps = helper.make_sequence_type_proto(
        helper.make_map_type_proto(7, helper.make_tensor_type_proto(1, []))
    )
    outputs = [helper.make_tensor_value_info("label", 7, [None]), helper.make_value_info("by_class", maps)]
    graph = helper.make_graph(nodes, "test", [helper.make_tensor_value_info("x", 1, [None, 42])], outputs)
    opsets = [helper.make_opsetid("ai.onnx.ml", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), tmp_path / "net.onnx")
    wanted = jax.nn.softmax((IMAGES[..., 0].reshape(3, 42) - 0.5) / 4 @ weights.T + [0.5, -1])
    np.testing.assert_allclose(
        ja.load_model(tmp_path / "net.onnx", black_box=black_box)(IMAGES[..., :1]), wanted, atol=1e-6
    )


@pytest.mark.parametrize("black_box", [False, True])
def test_examples_for_a_file_with_uint8_input_have_whole_levels(tmp_path, black_box):
    add = Builder()
    scores = add("MatMul", add("Flatten", add("Cast", "x", to=1)), add.random(126, 3) / 255)
    path = add.save(tmp_path / "net.onnx", [scores], ("n", 7, 6, 3), dtype=onnx.TensorProto.UINT8)
    model, images = ja.load_model(path, black_box=black_box), np.rint(IMAGES * 255).astype(np.uint8)
    labels = run(path, images).argmax(1)
    method = ja.Square(0.3, np.inf, 200) if black_box else ja.PGD(0.3, np.inf)
    result = ja.attack(jax.random.key(0), model, images, labels, method)
    levels = result.adversarial * 255
    np.testing.assert_allclose(levels, np.rint(levels), atol=1e-4)
    assert result.success.all() and (run(path, np.rint(levels).astype(np.uint8)).argmax(1) != labels).all()
