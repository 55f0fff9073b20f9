//! What the types forbid. This is no module: `misuse.rs` compiles it, and checks each marked line.

use std::thread;

use rsrdma::{flavor::*, op::*, *};

type Numbers<'mpi> = Window<'mpi, u64>;

fn a_buffer_dies_before_its_epoch_ends(window: &mut Numbers) {
    window.fence(|epoch| {
        let inside = [1];
        epoch.put(&inside, 0, 0) //~ E0597
    });
}

fn a_buffer_dies_before_its_batch_ends(epoch: &Epoch<u64, Passive>) {
    epoch.with_flush(|batch| {
        let mut inside = 0;
        batch.fetch_and_op(&1, &mut inside, 0, 0, Sum) //~ E0597
    });
}

fn a_buffer_dies_before_a_locked_window_s_batch_ends(window: &Locked<u64>) {
    window.with_flush_local(|batch| {
        let mut inside = 0;
        batch.get(&mut inside, 0, 0) //~ E0597
    });
}

fn a_locked_window_lends_its_part(window: &mut Locked<u64>) {
    window.window().local(|part| part.fill(0)); //~ E0596
}

fn an_epoch_s_lifetime_is_shortened<'long: 'short, 'short, 'a>(
    epoch: &'a Epoch<'long, u64, Active>,
) -> &'a Epoch<'short, u64, Active> {
    epoch //~ lifetime
}

fn an_origin_is_changed_in_flight(window: &mut Numbers, mut data: [u64; 1]) {
    window.lock_all(|epoch| {
        epoch.put(&data, 0, 0)?;
        data[0] = 2; //~ E0506
        Ok(())
    });
}

fn a_fetched_value_is_read_early(window: &mut Numbers, mut value: u64) {
    window.fence(|epoch| {
        epoch.get(&mut value, 0, 0)?;
        Ok(value + 1) //~ E0503
    });
}

fn a_swapped_value_is_read_early(window: &mut Numbers, mut value: u64) {
    window.lock_all(|epoch| {
        epoch.compare_and_swap(&1, &0, &mut value, 0, 0)?;
        Ok(value + 1) //~ E0503
    });
}

fn a_request_is_forgotten_to_free_its_buffer(window: &mut Numbers, mut data: Vec<u64>) {
    window.lock_all(|epoch| {
        std::mem::forget(epoch.rget(&mut data, 0, 0)?);
        data.clear(); //~ E0499
        Ok(())
    });
}

fn two_gets_share_a_buffer(window: &mut Numbers, mut value: u64) {
    window.fence(|epoch| {
        epoch.get(&mut value, 0, 0)?;
        epoch.get(&mut value, 1, 0) //~ E0499
    });
}

fn a_get_writes_through_a_shared_reference(epoch: &Epoch<u64, Active>, layout: &Layout<u64>) {
    epoch.get(&[0_u64], 0, 0); //~ E0277
    epoch.get(layout.of(&[0_u64]), 0, 0); //~ E0277
}

fn an_epoch_escapes(window: &mut Numbers) {
    window.fence(|epoch| Ok(epoch)); //~ lifetime
}

fn a_request_escapes(window: &mut Numbers) {
    window.lock_all(|epoch| epoch.rput(&1, 0, 0)); //~ lifetime
}

fn cells_escape(window: &mut Numbers) {
    window.lock_all(|epoch| epoch.part(0)); //~ lifetime
}

fn a_lent_part_escapes(window: &mut Numbers) {
    window.local(|part| part); //~ lifetime
}

fn a_frozen_part_escapes(window: &mut Window<u64, Shared>) {
    window.freeze(|parts| parts[0]); //~ lifetime
}

fn a_frozen_part_is_written(window: &mut Window<u64, Shared>) {
    window.freeze(|parts| parts[0][0] = 1); //~ E0594
}

fn the_part_is_lent_inside_an_epoch(epoch: &Epoch<u64, Active>) {
    epoch.window().local(|_| ()); //~ E0596
}

fn epochs_are_nested(mut window: Numbers) {
    window.fence(|_| window.lock_all(|_| Ok(()))); //~ E0499
}

fn regions_go_inside_an_epoch(epoch: &Epoch<u64, Passive, Dynamic>, region: Region) {
    epoch.window().detach(region.id()); //~ E0596
    epoch.window().close_region(region); //~ E0596
}

fn a_closed_region_is_used(window: &mut Window<u64, Dynamic>, region: Region) {
    window.close_region(region);
    window.fence(|epoch| epoch.put(&1, &region, 0)); //~ E0382
}

fn a_dynamic_window_is_given_an_address(epoch: &Epoch<u64, Active, Dynamic>) {
    epoch.put(&1, 0_i32, 0x7fff_0000); //~ E0277
}

fn a_flavor_s_call_is_made_on_another(mut window: Numbers) {
    window.attach(vec![]); //~ E0599
    window.freeze(|_| ()); //~ E0599
    window.into_vec(); //~ E0599
}

fn passive_calls_are_made_in_an_active_epoch(epoch: &Epoch<u64, Active>) {
    epoch.flush(0); //~ E0599
    epoch.rput(&1, 0, 0); //~ E0599
    epoch.put_notify(&1, 0, 0, 0); //~ E0599
    epoch.part(0); //~ E0599
}

fn borrowed_memory_is_used_beside_its_window(builder: WindowBuilder, mut memory: [u64; 1]) {
    builder.create_scoped(&mut memory, |_| Ok(memory[0])); //~ E0502
}

fn elements_are_not_plain_data(builder: WindowBuilder) {
    builder.allocate::<bool>(1); //~ E0277
    builder.allocate::<&u8>(1); //~ E0277
    builder.allocate::<(u8, u32)>(1); //~ E0277
}

fn elements_are_of_another_type(epoch: &Epoch<u64, Active>, layout: &Layout<u8>) {
    epoch.put(&[1.0_f64], 0, 0); //~ E0277
    epoch.put(&1_u64, 0, layout.at(0)); //~ E0277
}

fn operations_do_not_suit_the_type(real: &Epoch<f64, Passive>, pair: &Epoch<[u8; 2], Passive>) {
    real.accumulate(&1.0, 0, 0, BitAnd); //~ E0277
    real.fetch_and_op_now(1.0, 0, 0, LogicalOr); //~ E0277
    real.compare_and_swap_now(1.0, 0.0, 0, 0); //~ E0277
    real.accumulate(&1.0, 0, 0, NoOp); //~ E0277
    pair.accumulate(&[1_u8, 2], 0, 0, Sum); //~ E0277
}

struct Own;
impl FetchOperation<Own> for Sum {} //~ E0277

fn promises_are_made_in_safe_code(window: &mut Numbers, builder: WindowBuilder) {
    window.lock_all_unchecked(|_| Ok(())); //~ E0133
    window.lock_unchecked(Lock::Shared, &[0], |_| Ok(())); //~ E0133
    window.pscw_unchecked(&[], &[], |_| Ok(())); //~ E0133
    builder.same_op(); //~ E0133
    builder.single_intrinsic(); //~ E0133
}

fn a_window_outlives_mpi(mpi: Universe) {
    let world = mpi.world();
    let _window = WindowBuilder::new(&mpi, &world).allocate::<u8>(1);
    drop(mpi); //~ E0505
}

fn a_layout_outlives_mpi(mpi: Universe) {
    let window = WindowBuilder::new(&mpi, &mpi.world()).allocate::<u8>(1).unwrap();
    let _layout = Layout::strided(&window, 1, 1, 1);
    drop(window);
    drop(mpi); //~ E0505
}

fn crosses_threads(_: impl Send) {}

fn handles_cross_threads(mpi: Universe, window: Numbers, layout: Layout<u8>) {
    crosses_threads(&window); //~ E0277
    crosses_threads(window); //~ E0277
    crosses_threads(layout); //~ E0277
    crosses_threads(mpi); //~ E0277
}

fn an_epoch_crosses_threads(epoch: &Epoch<u64, Passive>) {
    crosses_threads(epoch); //~ E0277
    crosses_threads(epoch.rput(&1, 0, 0)); //~ E0277
}

fn a_thread_outlives_its_epoch(window: &'static mut Numbers<'static>) {
    window.lock_all(|epoch| {
        let threads = epoch.threads()?;
        Ok(thread::spawn(move || threads.with_flush(|_| Ok(())))) //~ E0521
    });
}

fn a_sealed_method_is_called(source: impl Source<u64>) {
    source.for_reading(); //~ E0061
}
