//! The checks that every BTL must pass: its [`contract`] by itself, and [`windows`] on top of it.

pub mod contract;
pub mod windows;

/// Makes a test of each check, in a module of the given name. The expression gives a
/// [`Subject`](crate::Subject), and is evaluated anew for each test. An attribute before the name, such
/// as `#[ignore]`, goes on every test.
///
/// The contract is checked on the first driver of ranks 0 and 1, so they must be within its reach.
#[macro_export]
macro_rules! conformance {
    ($(#[$attribute:meta])? $module:ident, $subject:expr) => {
        mod $module {
            #[allow(unused_imports)]
            use super::*;

            $crate::conformance!(@tests [$(#[$attribute])?] $subject, contract:
                messages_of_every_size_arrive_once_and_whole,
                a_flood_meets_back_pressure_and_loses_nothing,
                transfers_move_exactly_their_bytes,
                an_offloading_btl_has_copied_a_short_write_when_it_returns,
                an_offloading_btl_moves_exactly_the_bytes_of_a_vector,
                overlapping_registrations_are_independent,
                atomics_do_what_they_offer,
                atomics_keep_the_order_that_is_promised,
                a_sleeper_is_woken,
                a_bad_address_is_an_error,
            );
            $crate::conformance!(@tests [$(#[$attribute])?] $subject, windows:
                all_ranks_accumulate_into_all_ranks,
                puts_and_gets_of_every_size_complete_at_a_flush,
                fetch_and_add_and_swap_are_atomic,
                accumulates_keep_their_order_across_sizes,
                exclusive_locks_exclude_each_other_and_lock_all,
                post_and_start_run_back_to_back,
                a_notification_never_shows_before_its_data,
                a_computing_target_is_served,
                threads_share_a_window,
                random_programs_agree_with_the_model,
            );
        }
    };
    (@tests $attributes:tt $subject:expr, $group:ident: $($check:ident,)*) => {
        $($crate::conformance!(@test $attributes $subject, $group::$check);)*
    };
    (@test [$(#[$attribute:meta])?] $subject:expr, $group:ident::$check:ident) => {
        #[test]
        $(#[$attribute])?
        fn $check() {
            $crate::conformance::$group::$check(&$subject);
        }
    };
}
