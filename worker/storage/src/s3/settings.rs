//! The `AWS_*` variables, as a job's Secret or a shell sets them.

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::{ClientOptions, RetryConfig};
use reqwest::Url;

use crate::Fault;

/// Whom requests are signed as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identity {
    Keys,
    Anonymous,
    /// A role that the pod's service account was given.
    Workload,
    /// Nothing else is set, so the library asks the machine's metadata service for its role.
    Machine,
}

/// The installation's server, for those who name none. These cannot be `AWS_*` variables, which a
/// job's Secret has to be free to set or to leave out.
const DEFAULT_ENDPOINT: &str = "WARMSET_S3_ENDPOINT";
const DEFAULT_REGION: &str = "WARMSET_S3_REGION";

pub struct Settings(Vec<(String, Key, String)>);

impl Settings {
    pub fn new(environment: impl Iterator<Item = (String, String)>) -> Self {
        let (mut settings, mut defaults) = (Self(Vec::new()), Vec::new());
        for (name, value) in environment {
            // A Secret made with `echo` or from a file ends in a newline.
            let value = value.trim().to_owned();
            match (name.as_str(), name.to_ascii_lowercase().parse()) {
                _ if value.is_empty() => {}
                (DEFAULT_ENDPOINT, _) => defaults.push((name, Key::Endpoint, value)),
                (DEFAULT_REGION, _) => defaults.push((name, Key::Region, value)),
                (_, Ok(key)) if name.starts_with("AWS_") => settings.0.push((name, key, value)),
                _ => {}
            }
        }
        if settings.has(Key::Region) || settings.has(Key::DefaultRegion) {
            defaults.retain(|(_, key, _)| *key != Key::Region);
        }
        if !settings.has(Key::Endpoint) && !settings.has(Key::S3Endpoint) {
            settings.0.extend(defaults);
        }
        settings
    }

    fn has(&self, key: Key) -> bool {
        self.value(key).is_some()
    }

    fn value(&self, key: Key) -> Option<&str> {
        let (.., value) = self.0.iter().rfind(|(_, other, _)| *other == key)?;
        Some(value)
    }

    /// It is empty for Amazon S3.
    pub fn endpoint(&self) -> &str {
        let endpoint = self.value(Key::S3Endpoint).or(self.value(Key::Endpoint));
        endpoint.unwrap_or_default().trim_end_matches('/')
    }

    pub fn has_conditional_writes(&self) -> bool {
        self.value(Key::ConditionalPut) != Some("disabled")
    }

    pub fn identity(&self) -> Identity {
        let has = |key| self.has(key);
        let is_yes = |value: &str| {
            ["1", "true", "on", "yes", "y"].contains(&value.to_ascii_lowercase().as_str())
        };
        if self.value(Key::SkipSignature).is_some_and(is_yes) {
            Identity::Anonymous
        } else if has(Key::AccessKeyId) || has(Key::SecretAccessKey) {
            Identity::Keys
        // The library ignores half of either pair, and takes the machine's role.
        } else if (has(Key::WebIdentityTokenFile) && has(Key::RoleArn))
            || (has(Key::ContainerCredentialsFullUri) && has(Key::ContainerAuthorizationTokenFile))
            || has(Key::ContainerCredentialsRelativeUri)
        {
            Identity::Workload
        } else {
            Identity::Machine
        }
    }

    /// The library's own retries are off: they can be neither cancelled nor told from a hang. So is
    /// its time limit, which is the same for a request of any size.
    pub fn builder(&self, bucket: &str, options: ClientOptions) -> Result<AmazonS3Builder, Fault> {
        if self.has(Key::AccessKeyId) != self.has(Key::SecretAccessKey) {
            let cause = "only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set; set both";
            return Err(Fault::Invalid(cause.into()));
        }
        // An endpoint is plain HTTP only where its user wrote so.
        let options = options.with_timeout_disabled().with_allow_http(true);
        // Every server deletes single objects. Google Cloud Storage, for one, refuses bulk deletes.
        let mut builder = (AmazonS3Builder::new().with_client_options(options))
            .with_config(Key::DisableBulkDelete, "true");
        for (name, key, value) in &self.0 {
            check(*key, value).map_err(|rule| Fault::Invalid(format!("{name} must be {rule}")))?;
            builder = builder.with_config(*key, value);
        }
        Ok(builder.with_bucket_name(bucket).with_retry(RetryConfig {
            max_retries: 0,
            ..RetryConfig::default()
        }))
    }
}

/// The library panics on what cannot go in a URL or a header.
fn check(key: Key, value: &str) -> Result<(), &'static str> {
    let is_word = value.bytes().all(|byte| byte.is_ascii_graphic());
    let is_url = || {
        let has_scheme = value.starts_with("http://") || value.starts_with("https://");
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b":/.-_~[]%".contains(&byte);
        has_scheme && value.bytes().all(is_plain) && Url::parse(value).is_ok()
    };
    let is_region = || (value.bytes()).all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b));
    match key {
        Key::Endpoint | Key::S3Endpoint | Key::StsEndpoint | Key::MetadataEndpoint if !is_url() => {
            Err("a URL such as https://s3.example.com or http://10.0.0.7:9000, with no user name")
        }
        Key::Region | Key::DefaultRegion if !is_region() => Err("a region such as us-east-1"),
        Key::ConditionalPut if !["etag", "disabled"].contains(&value) => Err("etag or disabled"),
        Key::AccessKeyId | Key::Token if !is_word => Err("one word, in ASCII"),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(variables: &[(&str, &str)]) -> Settings {
        Settings::new((variables.iter()).map(|&(name, value)| (name.into(), value.into())))
    }

    #[test]
    fn a_value_is_trimmed_and_other_variables_are_ignored() {
        let given = settings(&[
            ("AWS_ACCESS_KEY_ID", "key\n"),
            ("AWS_SECRET_ACCESS_KEY", "secret"),
            ("TOKEN", "not for S3"),
        ]);
        let builder = given.builder("bucket", ClientOptions::new()).unwrap();
        assert_eq!(builder.get_config_value(&Key::AccessKeyId).unwrap(), "key");
        assert_eq!(builder.get_config_value(&Key::Token), None);
    }

    #[test]
    fn the_installations_server_and_region_yield_to_a_jobs_own() {
        let (ours, theirs) = ("https://ours.test", "https://theirs.test");
        let defaults = [(DEFAULT_ENDPOINT, ours), (DEFAULT_REGION, "home")];
        for (own, endpoint, region) in [
            (("AWS_ENDPOINT_URL", ""), ours, Some("home")),
            (("AWS_DEFAULT_REGION", "away"), ours, Some("away")),
            (("AWS_ENDPOINT_URL", theirs), theirs, None),
        ] {
            let given = settings(&[defaults[0], own, defaults[1]]);
            let builder = given.builder("bucket", ClientOptions::new()).unwrap();
            assert_eq!(builder.get_config_value(&Key::Endpoint).unwrap(), endpoint);
            assert_eq!(builder.get_config_value(&Key::Region).as_deref(), region);
        }
    }

    #[test]
    fn a_bad_value_is_named_and_not_shown() {
        for (name, value) in [
            ("AWS_ENDPOINT_URL", "hunter2:9000"),
            ("AWS_ENDPOINT_URL", "https://me:hunter2@s3.example.com"),
            ("AWS_REGION", "hunter2 east"),
            ("AWS_CONDITIONAL_PUT", "hunter2"),
            ("AWS_SESSION_TOKEN", "hunter2\nx"),
        ] {
            let refusal = settings(&[(name, value)]).builder("bucket", ClientOptions::new());
            let message = refusal.unwrap_err().to_string();
            assert!(message.contains(name) && !message.contains("hunter2"));
        }
    }
}
