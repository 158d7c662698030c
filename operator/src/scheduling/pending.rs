//! What applying a plan needs to know of each job, and the planner does not.

use crate::cache::derived::CachedJob;
use crate::cache::ooms::Cooldown;
use crate::cache::variants::Listed;
use crate::reconcile::job::demand::Demand;

pub const CLAIM_IN_USE: &str = "ClaimInUse";
pub const CLAIM_NOT_FOUND: &str = "ClaimNotFound";
pub const INVALID_EXPRESSION: &str = "InvalidExpression";
pub const RUNTIME_NOT_FOUND: &str = "RuntimeNotFound";

/// Why no GPU would help a job: a reason and a message for its status.
pub type Blocker = (&'static str, String);

#[derive(Default)]
pub struct PendingJobs<'a> {
    /// One for each of the snapshot's jobs.
    pub planned: Vec<Pending<'a>>,
    /// The jobs that the planner is not asked about, and that have no other news to show.
    pub blocked: Vec<(&'a CachedJob, Blocker)>,
}

pub struct Pending<'a> {
    pub demand: Demand<'a>,
    pub model: &'a Listed,
    pub cooldown: Option<Cooldown<'a>>,
}
