//! A block goes back and forth between two hosts: by notified put, and by put, flush, flag, flush.

use rsrdma::{
    Epoch, Passive, Result, Universe, WindowBuilder,
    op::{NoOp, Replace},
};

use crate::{compare, time};

const REPEATS: u64 = 100;
const ROUNDS: usize = 31;

const FLAG: usize = 0;
const DATA: usize = 1;

pub fn run(mpi: &Universe) -> Result<()> {
    for len in [1, 128, 1024] {
        let mut window = WindowBuilder::new(mpi, &mpi.world()).counters(1).allocate(DATA + len)?;
        let (rank, path) = (window.rank(), window.path(1).unwrap_or("MPI"));
        let (mut block, mut turns) = (vec![0; len], [0; 2]);
        let [notified, flagged, ratio] = window.lock_all(|epoch| {
            let arrived = &epoch.part(rank)?[DATA + len - 1];
            compare(ROUNDS, |with_flag| {
                let turn = &mut turns[usize::from(with_flag)];
                time(2 * REPEATS, || {
                    (0..2 * REPEATS).try_for_each(|hop| {
                        *turn += u64::from(hop % 2 == 0);
                        if hop % 2 == rank as u64 {
                            block[len - 1] = *turn;
                            return send(epoch, with_flag, &block, *turn);
                        }
                        receive(epoch, with_flag, *turn)?;
                        assert_eq!(arrived.get(), *turn);
                        Ok(())
                    })
                })
            })
        })?;
        if rank == 0 {
            if len == 1 {
                println!("Microseconds one way, via {path}\n");
                println!(
                    "| Bytes | put, flush, flag, flush | Notified | Speed-up |\n|---|---|---|---|"
                );
            }
            println!("| {} | {:.1} | {:.1} | {ratio:.2} |", 8 * len, flagged / 1e3, notified / 1e3);
        }
    }
    Ok(())
}

fn send(epoch: &Epoch<u64, Passive>, with_flag: bool, block: &[u64], turn: u64) -> Result<()> {
    let peer = 1 - epoch.window().rank();
    if !with_flag {
        return epoch.with_flush_local(|batch| batch.put_notify(block, peer, DATA, 0));
    }
    epoch.with_flush(|batch| batch.put(block, peer, DATA))?;
    epoch.with_flush(|batch| batch.accumulate(&turn, peer, FLAG, Replace))
}

fn receive(epoch: &Epoch<u64, Passive>, with_flag: bool, turn: u64) -> Result<()> {
    if !with_flag {
        return epoch.wait_notifications(0, turn).map(drop);
    }
    while epoch.fetch_and_op_now(0, epoch.window().rank(), FLAG, NoOp)? < turn {}
    epoch.sync()
}
