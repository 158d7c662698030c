//! Which of the GPUs that a job may use its policy prefers.

mod fastest;
mod forecast;
mod index;
mod policies;
mod replica_value;

pub use self::fastest::{Fastest, Pick};
pub use self::forecast::{Forecast, Load};
pub use self::policies::Policies;
