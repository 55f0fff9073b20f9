//! A window as a face holds it: the engine's window, its layers, and what MPI adds.

mod collective;
mod create;
mod free;
mod groups;
mod info;
mod layers;
mod places;
mod state;
mod thresholds;

pub(crate) use self::places::describe_call_on;
pub(crate) use self::{create::has_made_any, thresholds::complete_thresholds};
pub use self::{
    create::{Arguments, Refusal, create},
    free::free,
    info::{Chosen, Flavor, Info},
    places::describe_caller,
    state::Window,
};
