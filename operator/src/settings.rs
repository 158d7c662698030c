//! What an admin can change while the operator runs.

use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;
use warmset_core::Policy;

const DEFAULT_POLICY: &str = "defaultPolicy";
const WORKER_IDLE_SECONDS: &str = "workerIdleSeconds";

/// The config map that holds the settings.
#[derive(Clone, Debug, clap::Args)]
pub struct SettingsSource {
    /// The namespace of the config map that holds the settings.
    #[arg(long = "settings-namespace")]
    pub(crate) namespace: String,
    /// The name of that config map.
    #[arg(long = "settings-name")]
    pub(crate) name: String,
}

#[derive(Clone, Copy)]
pub struct Settings {
    /// For the jobs that name none.
    pub default_policy: Policy,
    /// How long a worker stays after its last job.
    pub worker_idle: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            default_policy: Policy::default(),
            worker_idle: Duration::from_hours(1),
        }
    }
}

impl Settings {
    /// Takes each good value, and returns a complaint about each bad one.
    pub fn update(&mut self, map: &ConfigMap) -> Vec<String> {
        let defaults = Self::default();
        let value = |key| Some(map.data.as_ref()?.get(key)?.trim());
        let mut complaints = Vec::new();
        match value(DEFAULT_POLICY).map_or(Ok(defaults.default_policy), parse_policy) {
            Ok(policy) => self.default_policy = policy,
            Err(mend) => complaints.push(format!(
                "{DEFAULT_POLICY} stays {}: {mend}",
                self.default_policy
            )),
        }
        match value(WORKER_IDLE_SECONDS).map_or(Ok(defaults.worker_idle), parse_seconds) {
            Ok(idle) => self.worker_idle = idle,
            Err(mend) => complaints.push(format!(
                "{WORKER_IDLE_SECONDS} stays {}: {mend}",
                self.worker_idle.as_secs()
            )),
        }
        complaints
    }
}

fn parse_policy(name: &str) -> Result<Policy, String> {
    match name.parse() {
        Ok(Policy::Custom) => Err("Custom needs an expression, so only a job can name it".into()),
        Ok(policy) => Ok(policy),
        Err(policies) => Err(format!("{name:?} is no policy; {policies}")),
    }
}

fn parse_seconds(text: &str) -> Result<Duration, String> {
    let seconds = (text.parse::<u32>())
        .map_err(|_| format!("{text:?} is not a whole number from 0 to {}", u32::MAX))?;
    Ok(Duration::from_secs(seconds.into()))
}
