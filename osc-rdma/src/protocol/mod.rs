//! Carries checked operations out. It knows nothing of epochs.
//!
//! Each part uses only those below it.
//!
//! | Part | Job |
//! |---|---|
//! | `origin` | The way in from a window: starts operations, flushes and waits |
//! | `target` | The way in from a worker: gives records to their window and protocol |
//! | `protocols` | One file for each way to carry an operation out, with both its sides |
//! | `dynamic` | Resolves a target's bytes to a mapping or a key |
//! | `state` | What a worker keeps for a window and its ranks |
//! | `select` | Which protocol carries what |

mod dynamic;
mod origin;
mod protocols;
pub(crate) mod select;
mod state;
mod target;

pub(crate) use self::{
    origin::{Except, Exposed, Mode, Origin},
    select::Protocol,
    target::{Dispatcher, Expected},
};
