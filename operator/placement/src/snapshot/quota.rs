//! A namespace's `ResourceQuota` on GPUs.

use std::fmt;

/// The resource under which a quota counts a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QuotaResource {
    /// For shared and exclusive allocation.
    #[default]
    Extended,
    /// For DRA.
    DeviceClass,
}

impl QuotaResource {
    pub const ALL: [Self; 2] = [Self::Extended, Self::DeviceClass];

    /// Its key in a `ResourceQuota`.
    pub fn key(self) -> &'static str {
        match self {
            Self::Extended => "requests.nvidia.com/gpu",
            Self::DeviceClass => "gpu.nvidia.com.deviceclass.resource.k8s.io/devices",
        }
    }
}

/// The tightest of a namespace's quotas on one resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GpuQuota<'a> {
    pub name: &'a str,
    pub resource: QuotaResource,
    pub hard: usize,
    pub used_by_others: usize,
    /// How many of its workers' GPUs the API server has admitted under the quota.
    pub admitted: usize,
}

impl GpuQuota<'_> {
    /// A namespace whose workers hold this many GPUs starts no more.
    pub fn limit(&self) -> usize {
        self.hard.saturating_sub(self.used_by_others)
    }

    /// The workers past this many GPUs are removed. A quota's usage lags behind the pods that it counts,
    /// so only `hard` can show that one of those is too many.
    pub(crate) fn max_kept(&self) -> usize {
        self.limit().max(self.admitted.min(self.hard))
    }
}

impl fmt::Display for GpuQuota<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, key, hard) = (self.name, self.resource.key(), self.hard);
        write!(f, "the ResourceQuota {name} limits {key} to {hard}")?;
        match (self.used_by_others, self.limit()) {
            (0, 0) => Ok(()),
            (0, _) => f.write_str(", and the namespace's workers have reached that"),
            (others, 0) => write!(f, ", and other pods use {others}"),
            (others, _) => write!(f, ": other pods use {others}, and workers have the rest"),
        }
    }
}
