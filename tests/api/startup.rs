//! What `rsrdma::initialize` does to the process, and which component it chooses.

use std::{collections::BTreeMap, env, ffi::OsString, sync::mpsc, thread};

use rsrdma::Threading;

use crate::{Ranks, finishes, irregular, is_open_mpi, job, run, start};

fn variables() -> BTreeMap<OsString, OsString> {
    env::vars_os().collect()
}

/// Open MPI sets variables of its own as it starts, so until then only ours can be looked for.
#[test]
fn the_environment_stays_as_it_is_once_there_are_threads() {
    finishes(job(|on_engine| {
        let (_running, stop) = mpsc::channel::<()>();
        thread::spawn(move || stop.recv());
        let ours = rsrdma::component::environment().unwrap();
        let values = || ours.iter().map(|(name, _)| env::var_os(name)).collect::<Vec<_>>();
        let before = values();
        let mpi = start(Threading::Single)?;
        assert_eq!(values(), before);

        let before = variables();
        Ranks::new(&mpi, on_engine).allocate::<u8>(1)?.fence(|epoch| epoch.put(&1, 0, 0))?;
        assert_eq!(variables(), before);
        Ok(())
    }));
}

/// The scenarios are those that take another way off the engine. Other MPIs have no components to choose.
#[test]
fn a_choice_of_another_component_wins() {
    let job =
        job(|_| run(&Ranks::new(&*start(Threading::Single)?, !is_open_mpi()), &[irregular::ALL]));
    finishes(job.mca("osc", "sm"));
}

#[test]
fn the_engine_comes_first_among_several_components() {
    let job = job(|_| Ranks::new(&*start(Threading::Single)?, true).allocate::<u8>(1).map(drop));
    finishes(job.env("OMPI_MCA_osc", "sm,rsrdma"));
}
