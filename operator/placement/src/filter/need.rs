//! What a job is told when no node could hold it.

use std::fmt;

use warmset_core::Size;

/// The GPUs that a job needs on one node, and that no node or pool has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Need {
    pub(crate) gpus: usize,
    /// Whether the job could state fewer, and fit.
    pub(crate) may_be_fewer: bool,
    /// On each GPU, if the model has been measured.
    pub(crate) bytes: Option<u64>,
    /// The most GPUs that a node has, and the memory of each.
    pub(crate) most: (usize, u64),
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // A CPU slot has no size.
        let sized = |bytes: Option<u64>| match bytes.filter(|_| self.most.1 < u64::MAX) {
            Some(bytes) => format!(" of {}", Size(bytes)),
            None => String::new(),
        };
        write!(
            f,
            "the job needs {} GPUs{} on one node, and the largest node that it may use has {}{}: \
             add such a node, or ",
            self.gpus,
            sized(self.bytes),
            self.most.0,
            sized(Some(self.most.1)),
        )?;
        f.write_str(if self.may_be_fewer {
            "lower spec.gpusPerWorker"
        } else {
            "use a smaller or quantized model"
        })
    }
}
