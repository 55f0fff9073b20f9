//! Cases that change the target's window, which must then hold exactly what that many steps leave.

use std::time::{Duration, Instant};

use super::{Outcome, Trial};
use crate::bench::datatype::{Element, Op, Shape};
use crate::bench::timer::{self, Timing};
use crate::bench::window::Window;
use crate::world::ORIGIN;

/// An operation, its operands, and a model of applying it many times over.
pub struct Update<T> {
    op: Op,
    initial: T,
    operand: fn(usize) -> T,
    /// What `initial` becomes after an operand was applied so many times, at least once.
    after: fn(T, u64) -> T,
}

/// Operands repeat with a prime period, so that misplaced data shows.
const PERIOD: usize = 61;

/// A signed power of two. Sums of one are exact up to 2^24 of them in `f32`, and then stop growing.
fn power_of_two(index: usize) -> i32 {
    let index = index % PERIOD;
    (1 - (index as i32 & 1) * 2) << (index / 2)
}

pub const FLOAT_SUM: Update<f32> = Update {
    op: Op::Sum,
    initial: 0.0,
    operand: |index| power_of_two(index) as f32,
    after: |operand, times| operand * times.min(1 << f32::MANTISSA_DIGITS) as f32,
};

pub const DOUBLE_SUM: Update<f64> = Update {
    op: Op::Sum,
    initial: 0.0,
    operand: |index| power_of_two(index).into(),
    after: |operand, times| operand * times as f64,
};

pub const FLOAT_REPLACE: Update<f32> = Update {
    op: Op::Replace,
    initial: 0.5,
    operand: |index| index as f32,
    after: |operand, _| operand,
};

pub const INT16_MAX: Update<i16> = Update {
    op: Op::Max,
    initial: 30,
    operand: |index| (index % PERIOD) as i16,
    after: |operand, _| operand.max(30),
};

pub const INT32_SUM: Update<i32> = Update {
    op: Op::Sum,
    initial: 0,
    operand: |index| 1 + (index % 3) as i32,
    after: |operand, times| operand.wrapping_mul(times as i32),
};

pub const UINT64_XOR: Update<u64> = Update {
    op: Op::BitXor,
    initial: u64::MAX,
    operand: |index| index as u64 + 1,
    after: |operand, times| !(operand * (times % 2)),
};

impl<T: Element> Update<T> {
    /// Lets `time` apply the update to `shape` once a step, and checks the whole window afterwards.
    #[inline]
    pub(super) fn checked(
        &self,
        trial: &Trial,
        shape: Shape,
        time: impl FnOnce(&Window<T>) -> Timing,
    ) -> Outcome {
        let window = trial.window(shape, |_| self.initial, self.operand);
        let timing = time(&window);
        window.verify_target(|index| {
            shape
                .origin_index(index)
                .map_or(self.initial, |index| (self.after)((self.operand)(index), timing.steps))
        })?;
        Ok(timing.microseconds)
    }

    /// Times `issue` and a flush under `lock_all`.
    #[inline]
    fn flushed(&self, trial: &Trial, shape: Shape, issue: impl Fn(&Window<T>)) -> Outcome {
        self.checked(trial, shape, |window| {
            trial.under_lock_all(window, || {
                trial.alone(|| {
                    issue(window);
                    window.flush();
                })
            })
        })
    }

    pub fn accumulate(&self, trial: &Trial) -> Outcome {
        let op = self.op.handle();
        self.flushed(trial, Shape::dense::<T>(trial.bytes), |window| window.accumulate(op))
    }

    pub fn accumulate_strided(&self, trial: &Trial, block: usize, stride: usize) -> Outcome {
        let op = self.op.handle();
        self.flushed(trial, Shape::strided::<T>(trial.bytes, block, stride), |window| {
            window.accumulate(op)
        })
    }
}

fn floats(trial: &Trial) -> Shape {
    Shape::dense::<f32>(trial.bytes)
}

pub fn put(trial: &Trial) -> Outcome {
    FLOAT_REPLACE.flushed(trial, floats(trial), |window| window.put())
}

pub fn put_strided(trial: &Trial, block: usize, stride: usize) -> Outcome {
    FLOAT_REPLACE
        .flushed(trial, Shape::strided::<f32>(trial.bytes, block, stride), |window| window.put())
}

/// One accumulate for each element, each followed by `after_each`, and then one flush. Per accumulate.
pub fn burst(trial: &Trial, after_each: impl Fn(&Window<f32>)) -> Outcome {
    let (sum, len) = (Op::Sum.handle(), floats(trial).elements());
    let all = |window: &Window<f32>| {
        for index in 0..len {
            window.accumulate_one(index, sum);
            after_each(window);
        }
    };
    Ok(FLOAT_SUM.flushed(trial, floats(trial), all)? / len as f64)
}

pub fn lock(trial: &Trial) -> Outcome {
    let sum = Op::Sum.handle();
    FLOAT_SUM.checked(trial, floats(trial), |window| {
        trial.alone(|| {
            window.lock();
            window.accumulate(sum);
            window.unlock();
        })
    })
}

pub fn fence(trial: &Trial) -> Outcome {
    let (sum, is_origin) = (Op::Sum.handle(), trial.world.is_origin());
    FLOAT_SUM.checked(trial, floats(trial), |window| {
        window.fence();
        let timing = trial.together(|| {
            if is_origin {
                window.accumulate(sum);
            }
            window.fence();
        });
        window.last_fence();
        timing
    })
}

pub fn pscw(trial: &Trial) -> Outcome {
    let (world, sum) = (trial.world, Op::Sum.handle());
    let (origin, target) = (world.group_of(ORIGIN), world.group_of(world.target));
    FLOAT_SUM.checked(trial, floats(trial), |window| {
        trial.together(|| {
            if world.is_origin() {
                window.start(&target);
                window.accumulate(sum);
                window.complete();
            } else if world.is_target() {
                window.post(&origin);
                window.wait();
            }
        })
    })
}

/// Runs `then` in an epoch in which one accumulate has completed, so that locks and connections exist.
pub(super) fn after_first_use(trial: &Trial, then: impl FnOnce(&Window<f32>) -> Timing) -> Outcome {
    FLOAT_SUM.checked(trial, Shape::dense::<f32>(4), |window| {
        trial.under_lock_all(window, || {
            if trial.world.is_origin() {
                window.accumulate(Op::Sum.handle());
                window.flush();
            }
            trial.world.barrier();
            Timing { steps: 1, ..then(window) }
        })
    })
}

/// Times `flush` with nothing pending.
pub fn empty(trial: &Trial, flush: impl Fn(&Window<f32>)) -> Outcome {
    after_first_use(trial, |window| trial.alone(|| flush(window)))
}

/// Times an accumulate and its flush, issued when the target has 55 ms left to compute.
pub fn passive(trial: &Trial) -> Outcome {
    const COMPUTE: Duration = Duration::from_millis(60);
    const HEAD_START: Duration = Duration::from_millis(5);
    let (world, sum) = (trial.world, Op::Sum.handle());
    let samples = (trial.budget.div_duration_f64(COMPUTE) as usize).max(timer::FEWEST_SAMPLES);
    FLOAT_SUM.checked(trial, floats(trial), |window| {
        let accumulate = || {
            let start = Instant::now();
            if world.is_origin() {
                window.accumulate(sum);
                window.flush();
            }
            timer::microseconds(start.elapsed())
        };
        let sample = |_| {
            world.barrier();
            timer::compute(if world.is_target() { COMPUTE } else { HEAD_START });
            accumulate()
        };
        let times = trial.under_lock_all(window, || {
            accumulate();
            (0..samples).map(sample).collect()
        });
        Timing {
            microseconds: world.share(ORIGIN, timer::median(times)),
            steps: samples as u64 + 1,
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_model_of_a_float_sum_holds_past_its_precision() {
        let operand = (FLOAT_SUM.operand)(7);
        for times in [1, 1000, (1 << 24) + 5] {
            let sum = (0..times).fold(FLOAT_SUM.initial, |sum, _| sum + operand);
            assert_eq!(sum, (FLOAT_SUM.after)(operand, times));
        }
    }
}
