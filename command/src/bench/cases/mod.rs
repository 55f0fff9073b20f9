//! The cases. Each is collective, checks what it timed, and gives every rank the same outcome.

pub mod bystanders;
pub mod fetches;
pub mod lifetimes;
pub mod limits;
pub mod patterns;
pub mod progress;
pub mod threads;
pub mod updates;

use std::cell::OnceCell;
use std::time::Duration;

use super::array::{Array, WORD};
use super::datatype::{Element, Shape};
use super::memory::{Exposure, Memory};
use super::record::Failure;
use super::timer::{self, Timing};
use super::window::Window;
use crate::world::World;

/// A case's figure.
pub type Outcome = Result<f64, Failure>;

/// One run of a case.
pub struct Trial<'w> {
    pub world: &'w World,
    pub memory: Memory,
    pub bytes: usize,
    pub budget: Duration,
    /// What served the case's first window.
    pub served_by: OnceCell<String>,
}

impl<'w> Trial<'w> {
    fn window<T: Element>(
        &self,
        shape: Shape,
        exposed: impl Fn(usize) -> T,
        local: impl Fn(usize) -> T,
    ) -> Window<'w, T> {
        let window = Window::new(self.world, self.memory, shape, exposed, local);
        self.note_server(&window.exposure);
        window
    }

    fn array(&self, len: usize, slots: usize, initial: impl Fn(usize) -> u64) -> Array<'w> {
        let array = Array::new(self.world, self.memory, len, slots, initial);
        self.note_server(&array.exposure);
        array
    }

    /// The case's size in words of an [`Array`].
    fn words(&self) -> usize {
        self.bytes.div_ceil(WORD)
    }

    fn note_server(&self, exposure: &Exposure) {
        self.served_by.get_or_init(|| exposure.served_by());
    }

    fn alone(&self, step: impl FnMut()) -> Timing {
        timer::alone(self.world, self.budget, step)
    }

    fn together(&self, step: impl FnMut()) -> Timing {
        timer::together(self.world, self.budget, step)
    }

    /// Runs `epoch` on every rank, with the origin holding `lock_all`.
    fn under_lock_all<T: Element, R>(&self, window: &Window<T>, epoch: impl FnOnce() -> R) -> R {
        if !self.world.is_origin() {
            return epoch();
        }
        window.lock_all();
        let result = epoch();
        window.unlock_all();
        result
    }

    /// The time of a step, provided that no rank counted a `wrong` one.
    fn unless_wrong(&self, wrong: u64, timing: Timing) -> Outcome {
        match self.world.sum(wrong) {
            0 => Ok(timing.microseconds),
            wrong => Err(Failure::Wrong(format!("{wrong} wrong values in {} steps", timing.steps))),
        }
    }
}
