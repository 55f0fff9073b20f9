//! The vectored RDMA protocol: a NIC writes or reads the blocks of a noncontiguous put or get. The target
//! does nothing.
//!
//! Short blocks pass through the BTL's own buffers, many in one transfer. A block that is long at both
//! ends goes straight between the user's buffers.

use smallvec::SmallVec;

use super::rdma;
use crate::{
    btl::RemoteSlice,
    completion::Holds,
    error::Result,
    operation::{Action, Checked, Operand, Operation},
    protocol::state::{Context, Progress, Task},
    span::Span,
};

pub(super) fn advance(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    task: &mut Task,
) -> Result<Progress> {
    rdma::advance_with(context, checked, task, copy)
}

/// Posts transfers from byte `done` on. Returns whether all are posted, or `None` if RDMA cannot do the rest.
fn copy(
    context: &mut Context<'_>,
    checked: &Checked<'_>,
    remote: RemoteSlice,
    done: &mut usize,
) -> Option<bool> {
    let Operation { action, origin, result, len: total, .. } = checked.operation;
    let (is_put, interface) = (action == Action::Put, context.endpoint.interface());
    let (id, step, most) =
        (interface.id, interface.capabilities.rdma_step, interface.offload?.max_vector);
    let (lowest, local) =
        (checked.target.bounds(total).start, if is_put { origin } else { result });
    let slice =
        |(offset, len): (u64, usize)| remote.slice(offset.wrapping_sub(lowest) as usize, len);
    while *done < total {
        let left = total - *done;
        let ends = [local, checked.target.within(std::ptr::null_mut())];
        let run = ends.iter().fold(left.min(step), |run, end| end.skip(*done).block_len(run));
        let (len, posted) = if run >= most {
            let local = Span::new(local.skip(*done).address(), run);
            let remote = slice(checked.target.blocks(*done, run).next()?)?;
            // SAFETY: a checked buffer stays valid until the operation is locally complete.
            (run, unsafe { rdma::post(context, is_put, (local, None), remote) })
        } else {
            let len = left.min(most);
            // Listing the blocks is the costly part, and a full queue is polled many times.
            if !context.may_transfer(id, len) {
                break;
            }
            let here: SmallVec<[_; 16]> = spans(local.skip(*done), len).collect();
            let there: SmallVec<[_; 8]> =
                checked.target.blocks(*done, len).map(slice).collect::<Option<_>>()?;
            // SAFETY: as above.
            let posted = context.transfer(id, len, Holds::buffer(!is_put), |btl, token| unsafe {
                match is_put {
                    true => btl.write_vector(&here, &there, token),
                    false => btl.read_vector(&there, &here, token),
                }
            });
            (len, posted)
        };
        let Some(posted) = posted else { break };
        rdma::accepted(context, posted)?;
        *done += len;
    }
    Some(*done == total)
}

/// The next `len` bytes of a buffer.
fn spans(data: Operand<'_>, len: usize) -> impl Iterator<Item = Span> {
    let scattered = match data {
        Operand::Run(_) => None,
        Operand::Scattered { buffer, position } => {
            let blocks = buffer.layout.blocks(buffer.count, position, len);
            Some(blocks.map(move |(offset, len)| Span::new(buffer.address(offset), len)))
        }
    };
    data.run(len).into_iter().chain(scattered.into_iter().flatten())
}
