//! Making and freeing windows.

use rsrdma_abi::Aint;

use super::{Outcome, Trial};
use crate::bench::array::WORD;
use crate::bench::datatype::Element;
use crate::bench::memory::Exposure;
use crate::bench::record::Failure;
use crate::bench::timer;
use crate::world::ORIGIN;

pub fn create(trial: &Trial) -> Outcome {
    let open = || Exposure::new(trial.world, trial.memory, trial.bytes);
    trial.note_server(&open());
    Ok(trial.together(|| drop(open())).microseconds)
}

/// The time from the start of `MPI_Init` until both ranks have the job's first window.
pub fn first_window(trial: &Trial) -> Outcome {
    let world = trial.world;
    let exposure = Exposure::new(world, trial.memory, WORD);
    let elapsed = timer::microseconds(world.began.elapsed());
    trial.note_server(&exposure);
    Ok(world.share(ORIGIN, elapsed).max(world.share(world.target, elapsed)))
}

/// As in PETSc's star forests: each window carries one put in each direction, between two fences.
pub fn short_window(trial: &Trial) -> Outcome {
    if trial.bytes < WORD {
        return Err(Failure::Unavailable(format!("it needs {WORD} bytes")));
    }
    let (world, word) = (trial.world, u64::datatype());
    let (calls, constants) = (world.mpi.window_calls, &world.mpi.constants);
    let (partner, mut number, mut wrong) = (world.partner(world.rank), 0_u64, 0);
    let timing = trial.together(|| {
        let exposure = Exposure::new(world, trial.memory, trial.bytes);
        trial.note_server(&exposure);
        let mut address = exposure.own_displacement().to_ne_bytes();
        if trial.memory.is_dynamic() && world.takes_part() {
            world.swap(partner, &mut address);
        }
        number += 1;
        let (from, at) = ((&raw const number).cast(), Aint::from_ne_bytes(address));
        // SAFETY: both windows hold a word, which is read only once the put has ended.
        unsafe {
            (calls.fence)(0, exposure.handle);
            if world.takes_part() {
                (calls.put)(from, 1, word, partner, at, 1, word, exposure.handle);
            }
            (calls.fence)(constants.mode_nosucceed, exposure.handle);
            let found = || exposure.start.cast::<u64>().read_volatile();
            wrong += u64::from(world.takes_part() && found() != number);
        }
    });
    trial.unless_wrong(wrong, timing)
}
