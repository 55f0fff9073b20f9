//! Cases that bring values back to the origin, which checks one at every step.

use super::{Outcome, Trial};
use crate::bench::datatype::{Op, Shape};
use crate::bench::window::Window;

pub(super) fn exposed(index: usize) -> f32 {
    index as f32 + 1.0
}

pub(super) fn open<'w>(trial: &Trial<'w>, shape: Shape) -> Window<'w, f32> {
    trial.window(shape, exposed, |_| 0.0)
}

/// Times `read` and a flush. The last element is wiped and checked at each step, and all at the end.
fn timed_read(trial: &Trial, window: &Window<f32>, shape: Shape, read: impl Fn()) -> Outcome {
    let expected = |index| exposed(shape.target_index(index));
    let last = shape.elements() - 1;
    let (last_value, mut wrong) = (expected(last), 0);
    let timing = trial.under_lock_all(window, || {
        trial.alone(|| {
            window.store(last, 0.0);
            read();
            window.flush();
            wrong += u64::from(window.load(last) != last_value && window.fetches_to_host());
        })
    });
    window.verify_origin(expected)?;
    window.verify_target(exposed)?;
    trial.unless_wrong(wrong, timing)
}

fn get_shape(trial: &Trial, shape: Shape) -> Outcome {
    let window = open(trial, shape);
    timed_read(trial, &window, shape, || window.get())
}

pub fn get(trial: &Trial) -> Outcome {
    get_shape(trial, Shape::dense::<f32>(trial.bytes))
}

pub fn get_strided(trial: &Trial, block: usize, stride: usize) -> Outcome {
    get_shape(trial, Shape::strided::<f32>(trial.bytes, block, stride))
}

pub fn atomic_read(trial: &Trial) -> Outcome {
    let shape = Shape::dense::<f32>(trial.bytes);
    let window = open(trial, shape);
    timed_read(trial, &window, shape, window.atomic_reader())
}

/// Times `increment`, which is given a remote counter's value and must fetch the same.
fn timed_count(trial: &Trial, increment: impl Fn(&Window<u64>, u64) -> u64) -> Outcome {
    let window = trial.window(Shape::dense::<u64>(8), |_| 0, |_| u64::MAX);
    let (mut value, mut wrong) = (0, 0);
    let timing = trial.under_lock_all(&window, || {
        trial.alone(|| {
            wrong += u64::from(increment(&window, value) != value);
            value += 1;
        })
    });
    window.verify_target(|index| if index == 0 { timing.steps } else { 0 })?;
    trial.unless_wrong(wrong, timing)
}

pub fn fetch_add(trial: &Trial) -> Outcome {
    let sum = Op::Sum.handle();
    timed_count(trial, |window, _| window.fetch_and_op(1, sum))
}

pub fn compare_and_swap(trial: &Trial) -> Outcome {
    timed_count(trial, |window, value| window.compare_and_swap(value, value + 1))
}
