//! What is right on stock Open MPI is right here, by default, even where MPI does not promise it.

use rsrdma_harness::{Job, Route};

const ROUTES: [Route; 4] = [Route::OneHost, Route::WithoutCma, Route::FabricOnly, Route::Mixed];

#[test]
fn operations_take_effect_when_they_do_on_stock() {
    for route in ROUTES {
        Job::program("unflushed").over(route).succeeds();
        Job::program("unflushed").args(["end"]).over(route).succeeds();
    }
}

#[test]
fn so_they_do_by_a_nics_protocols_and_without_a_progress_thread() {
    Job::program("unflushed").on(2, 1).param("ofi_offload", "on").succeeds();
    Job::program("unflushed").on(2, 1).param("helper_thread", 0).succeeds();
}

/// Where Open MPI has the component `sm`, its collectives send no message.
#[test]
fn writes_precede_collectives_in_shared_memory() {
    let job = Job::program("unflushed").env("ONLY", "writes_precede_word_of_them");
    job.mca("coll_sm_priority", 100).mca("coll_xhc_priority", 100).succeeds();
}

#[test]
fn locks_are_held_on_return_and_hold_up_nobody_while_they_wait() {
    for (hosts, ranks_per_host) in [(1, 4), (2, 2), (4, 1)] {
        Job::program("locks").on(hosts, ranks_per_host).succeeds();
    }
    Job::program("locks").on(2, 2).param("helper_thread", 0).succeeds();
}

/// The oracle: these programs ask for nothing that stock does not give.
#[test]
#[ignore = "make test-5.0"]
fn stock_passes_them_since_5_0() {
    let on_stock = |program| {
        Job::program(program).without_exec().mca("osc", "^rsrdma,ucx").env("ON_STOCK", "1")
    };
    on_stock("unflushed").on(1, 2).succeeds();
    on_stock("unflushed").args(["end"]).on(1, 2).succeeds();
    on_stock("locks").on(2, 2).succeeds();
}
