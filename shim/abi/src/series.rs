//! The series of Open MPI that the component knows.

/// A release series of Open MPI. Its internal interfaces stay the same within one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Series {
    V4_1,
    V5_0,
    V6_0,
}

impl Series {
    /// Reads the series from a version such as `Open MPI v5.0.7`.
    pub fn of(version: &str) -> Option<Self> {
        let mut numbers = version.strip_prefix("Open MPI v")?.split('.');
        match (numbers.next()?, numbers.next()?) {
            ("4", "1") => Some(Self::V4_1),
            ("5", "0") => Some(Self::V5_0),
            ("6", "0") => Some(Self::V6_0),
            _ => None,
        }
    }
}
