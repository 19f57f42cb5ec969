import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embedshard as es
from embedshard.jax import Embeddings


def ones_like(batch):
    return {name: np.ones(rows.shape) for name, rows in batch.rows.items()}


def traced_step():
    """A jitted step, and a list that grows whenever it is compiled."""
    traces = []

    @jax.jit
    def step(rows, positions):
        traces.append(None)
        return jax.grad(lambda rows: sum(rows[name][positions[name]].sum() for name in rows))(rows)

    return step, traces


def test_rows_at_positions_are_the_rows_of_all_64_bit_ids(client, new_table):
    table = new_table(initializer=es.Normal(std=1.0))
    ids = np.array([[0, -1, 2**32], [2**63 - 1, -(2**63), 0]])
    batch = Embeddings(client).lookup({table.name: ids})
    rows, positions = batch.rows[table.name], batch.positions[table.name]
    assert isinstance(rows, jax.Array) and positions.dtype == np.int32
    assert batch.unique_ids[table.name].tolist() == [-(2**63), -1, 0, 2**32, 2**63 - 1]
    np.testing.assert_array_equal(np.asarray(rows)[positions], table.lookup(ids))
    np.testing.assert_array_equal(np.asarray(rows)[5:], np.zeros((1, 4)))


def test_training_equals_dense_training(client, new_table):
    options = {
        "optimizer": es.Adagrad(lr=0.1, initial_accumulator_value=0.1),
        "initializer": es.Normal(std=0.5),
    }
    users, items = new_table(**options), new_table(**options)
    all_ids = np.arange(300)
    dense = {table.name: table.lookup(all_ids) for table in (users, items)}
    sums = {name: np.full_like(rows, 0.1) for name, rows in dense.items()}

    @jax.jit
    @jax.grad
    def gradient(rows, positions, targets):
        user, history = (rows[table.name][positions[table.name]] for table in (users, items))
        return jnp.sum(((user * jnp.tanh(history).sum(axis=1)).sum(axis=1) - targets) ** 2)

    rng, embeddings = np.random.default_rng(0), Embeddings(client)
    for _ in range(100):
        ids = {users.name: rng.integers(300, size=32), items.name: rng.zipf(1.3, (32, 5)) % 300}
        targets = rng.standard_normal(32, np.float32)
        batch = embeddings.lookup(ids)
        batch.push(gradient(batch.rows, batch.positions, targets))
        for name, g in jax.device_get(gradient(dense, ids, targets)).items():
            sums[name] += g * g
            dense[name] = dense[name] - 0.1 * g / np.sqrt(sums[name])
    for table in (users, items):
        np.testing.assert_allclose(table.lookup(all_ids), dense[table.name], atol=1e-5)


def test_counts_that_waver_around_a_power_of_two_compile_once(client, new_table):
    names = [new_table().name for _ in range(4)]
    rng, embeddings, (step, traces) = np.random.default_rng(0), Embeddings(client), traced_step()
    for _ in range(30):
        batch = embeddings.lookup({name: np.arange(1000) % rng.integers(115, 140) for name in names})
        batch.push(step(batch.rows, batch.positions))
    assert len(traces) == 1
    assert {rows.shape for rows in batch.rows.values()} == {(256, 4)}


def test_sizes_only_grow_and_stop_at_the_number_of_ids(client, table):
    embeddings, (step, traces), sizes = Embeddings(client), traced_step(), []
    for count in [*range(1, 600, 13), 600, 5, 300]:
        batch = embeddings.lookup({table.name: np.arange(600) % count})
        step(batch.rows, batch.positions)
        sizes.append(len(batch.rows[table.name]))
    assert sizes == sorted(sizes) and set(sizes) == {64, 128, 256, 512, 600}
    assert len(traces) == 5


def test_a_large_evaluation_batch_leaves_the_training_size_alone(client, table):
    embeddings = Embeddings(client)
    batches = [np.arange(500) % 10, np.arange(5000), np.arange(500) % 10]
    assert [len(embeddings.lookup({table.name: ids}).rows[table.name]) for ids in batches] == [64, 5000, 64]


def test_padding_touches_no_row_whatever_its_gradient(client, table):
    batch = Embeddings(client).lookup({table.name: [7, 9, 7, 7, 9]})
    gradient = np.full((5, 4), np.nan)
    gradient[:2] = [[1], [2]]
    batch.push({table.name: gradient}, lr=0.5)
    assert len(table) == 2
    assert table.lookup([7, 9])[:, 0].tolist() == [-0.5, -1]


@pytest.mark.parametrize("ids", [[[3, -1], [-5, 3]], [[-1, -1], [-1, -1]], [[3, 4], [5, 6]]])
def test_a_padding_id_gives_zeros_and_gets_no_gradient(client, new_table, ids):
    table, ids = new_table(initializer=es.Constant(10.0)), np.array(ids)
    batch = Embeddings(client, padding_ids={table.name: -1}).lookup({table.name: ids})
    vectors = np.asarray(batch.rows[table.name])[batch.positions[table.name]]
    np.testing.assert_array_equal(vectors[..., 0], np.where(ids == -1, 0, 10))
    batch.push(traced_step()[0](batch.rows, batch.positions))
    real, counts = np.unique(ids[ids != -1], return_counts=True)
    assert len(table) == len(real)
    np.testing.assert_array_equal(table.lookup(real)[:, 0], 10 - counts)


def test_a_padding_id_may_lie_outside_the_table(client, new_table):
    table = new_table(rows=10)
    batch = Embeddings(client, padding_ids={table.name: 10}).lookup({table.name: [10, 2]})
    assert batch.unique_ids[table.name].tolist() == [2]


def test_an_empty_batch_is_a_step(client, table):
    batch = Embeddings(client).lookup({table.name: np.empty((0, 3), np.int64)})
    assert batch.rows[table.name].shape == (0, 4) and batch.positions[table.name].shape == (0, 3)
    batch.push(ones_like(batch))
    assert (table.step, len(table)) == (1, 0)


def test_a_frozen_table_is_left_out_of_the_push(client, table, new_table):
    frozen = new_table(optimizer=None)
    batch = Embeddings(client).lookup({table.name: [1], frozen.name: [1]})
    with pytest.raises(es.InvalidArgument, match="no optimizer"):
        batch.push(ones_like(batch))
    batch.push({table.name: jnp.ones((1, 4), jnp.bfloat16)})
    assert table.lookup(1).tolist() == [-1] * 4


def test_rows_may_be_donated_to_the_step(client, table):
    batch = Embeddings(client).lookup({table.name: [1, 1]})
    batch.push(jax.jit(lambda rows: jax.tree.map(lambda x: x + 1, rows), donate_argnums=0)(batch.rows))
    assert table.lookup(1).tolist() == [-1] * 4


def test_a_float64_table_needs_64_bit_jax(client, new_table):
    table = new_table(dtype="float64", initializer=es.Constant(0.1))
    with pytest.raises(es.InvalidArgument, match="jax_enable_x64"):
        Embeddings(client).lookup({table.name: [1]})
    with jax.enable_x64():
        assert Embeddings(client).lookup({table.name: [1]}).rows[table.name].tolist() == [[0.1] * 4]


def test_misuse_says_what_to_write_and_changes_nothing(client, table):
    name, embeddings = table.name, Embeddings(client)
    batch = embeddings.lookup({name: np.arange(100) % 3})
    for message, call in {
        "keep them in NumPy": lambda: embeddings.lookup({name: jnp.array([1])}),
        "must be integers": lambda: embeddings.lookup({name: [1.5]}),
        "ids by table name": lambda: embeddings.lookup([1]),
        "lookup was called in a function that JAX traces": jax.jit(
            lambda: embeddings.lookup({name: [1]}).rows
        ),
        "push was called in a function that JAX traces": lambda: jax.jit(batch.push)(batch.rows),
        r"shape \(100, 4\); expected \(64, 4\)": lambda: batch.push({name: np.ones((100, 4))}),
        "gradients by table name": lambda: batch.push(batch.rows[name]),
        "'other' is not in this batch": lambda: batch.push({**ones_like(batch), "other": np.ones(4)}),
        "holds nan": lambda: batch.push({name: np.full((64, 4), np.nan)}),
        "from es.connect": lambda: Embeddings(table),
        "misspelt": lambda: Embeddings(client, padding_ids={"misspelt": -1}),
        "one padding id": lambda: Embeddings(client, padding_ids={name: [0, 1]}),
    }.items():
        with pytest.raises(es.InvalidArgument, match=message):
            call()
    assert table.step == 0


def test_a_gradient_for_rows_that_were_replaced_is_refused(client, new_table, tmp_path):
    table = new_table()
    table.assign([1], np.zeros((1, table.spec.width)))
    table.client.export_table(table.name, tmp_path / "t.npz")
    batch = Embeddings(client).lookup({table.name: [1]})
    client.import_table(table.name, tmp_path / "t.npz")
    batch.push(ones_like(batch))
    with pytest.raises(es.Replaced):
        client.flush()
    assert not table.lookup([1]).any()
