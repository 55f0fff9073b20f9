//! The transport on real providers, in both registration modes.
//!
//! `RSRDMA_TEST_MPI=PREFIX` tests the libfabric in `PREFIX/lib`. `make test-fabrics` and
//! `make test-verbs` run the ignored tests.

mod conformance;
mod registration;
mod selection;
mod shm_apart;
mod support;
mod traffic;

/// One module for each provider, with a test for each case.
macro_rules! on_providers {
    (@tests $attributes:tt $provider:expr, [$($module:ident::$case:ident,)*]) => {$(
        on_providers!(@test $attributes $provider, $module::$case);
    )*};
    (@test [$(#[$attribute:meta])?] $provider:expr, $module:ident::$case:ident) => {
        #[test]
        $(#[$attribute])?
        fn $case() {
            let _watchdog = osc_testkit::Watchdog::start();
            for mode in [btl_ofi::MrMode::Auto, btl_ofi::MrMode::Basic] {
                println!("in mode {mode:?}");
                crate::$module::$case(&crate::support::config($provider, mode));
            }
        }
    };
    ($cases:tt $($(#[$attribute:meta])? $module:ident = $provider:expr;)*) => {$(
        mod $module {
            on_providers!(@tests [$(#[$attribute])?] $provider, $cases);
        }
    )*};
}

on_providers! {
    [
        registration::a_registration_is_shared_until_its_last_user_leaves,
        registration::a_new_window_at_an_old_address_gets_the_new_pages,
        registration::a_new_origin_at_an_old_address_sends_the_new_pages,
        registration::an_origin_may_be_read_only,
        traffic::a_peer_that_does_not_poll_takes_few_buffers_and_holds_up_no_other,
        traffic::dropping_ends_all_that_is_under_way,
        traffic::a_transport_that_has_had_traffic_can_sleep_again,
    ]
    tcp = crate::support::plain_tcp();
    tcp_rxm = "tcp;ofi_rxm";
    sockets = "sockets";
    shm = "shm";
    #[ignore = "needs an RDMA device: make test-verbs"]
    verbs = "verbs;ofi_rxm";
}
