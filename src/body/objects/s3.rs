//! Objects in an S3 bucket.

use std::{ops::Range, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use object_store::{
    Error as S3Error, ObjectStore, ObjectStoreExt, PutMode, RetryConfig, StaticCredentialProvider,
    UpdateVersion,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Variable, AwsCredential},
    path::Path,
};
use url::Url;

use super::{Object, Objects, Version, unavailable};
use crate::error::{Error, Reason, Result};

/// Not `Debug`, since it holds secrets. The usual AWS variables give what is absent.
pub struct S3Settings {
    /// `s3://bucket/prefix`.
    pub url: Url,
    pub endpoint: Option<Url>,
    pub region: Option<String>,
    pub credentials: S3Credentials,
}

pub enum S3Credentials {
    Key {
        id: String,
        secret: String,
    },
    Variables,
    /// The variables or, if they give none, the machine's metadata service.
    InstanceRole,
}

pub struct S3 {
    bucket: AmazonS3,
    prefix: Path,
}

impl S3 {
    /// Checks the settings. It does not reach the store.
    pub fn new(settings: S3Settings) -> Result<Self> {
        let S3Settings { url, endpoint, region, credentials } = settings;
        let name = url.host_str().filter(|name| *name == url.authority() && url.query().is_none());
        let (Some(name), Ok(prefix)) = (name, Path::from_url_path(url.path())) else {
            return Err(Error::invalid("url", "write it as s3://bucket or s3://bucket/prefix"));
        };
        let once = RetryConfig { max_retries: 0, ..RetryConfig::default() };
        let mut builder = AmazonS3Builder::from_env().with_bucket_name(name).with_retry(once);
        if let Some(endpoint) = endpoint {
            if !matches!(endpoint.scheme(), "http" | "https") || endpoint.authority().contains('@')
            {
                return Err(Error::invalid("endpoint", "write it as https://host:port"));
            }
            builder = builder.with_allow_http(endpoint.scheme() == "http");
            builder = builder.with_config(Variable::S3Endpoint, endpoint);
        }
        if let Some(region) = region {
            builder = builder.with_region(region);
        }
        match credentials {
            S3Credentials::Key { id, secret } => {
                let key = AwsCredential { key_id: id, secret_key: secret, token: None };
                builder = builder.with_credentials(Arc::new(StaticCredentialProvider::new(key)));
            }
            S3Credentials::Variables if !has_credentials(&builder) => {
                return Err(Reason::InvalidArgument.because(
                    "S3 needs credentials; give access_key_id and secret_access_key, set the usual \
                     AWS variables, or set instance_role",
                ));
            }
            S3Credentials::Variables | S3Credentials::InstanceRole => {}
        }
        let refused = |cause| Reason::InvalidArgument.because(format!("cannot use S3: {cause}"));
        Ok(Self { bucket: builder.build().map_err(refused)?, prefix })
    }

    fn path(&self, name: &str) -> Path {
        self.prefix.parts().chain(name.split('/').map(Into::into)).collect()
    }
}

fn has_credentials(builder: &AmazonS3Builder) -> bool {
    let ways: [&[Variable]; 4] = [
        &[Variable::AccessKeyId],
        &[Variable::WebIdentityTokenFile, Variable::RoleArn],
        &[Variable::ContainerCredentialsRelativeUri],
        &[Variable::ContainerCredentialsFullUri, Variable::ContainerAuthorizationTokenFile],
    ];
    ways.iter().any(|way| way.iter().all(|key| builder.get_config_value(key).is_some()))
}

#[async_trait]
impl Objects for S3 {
    async fn put(&self, name: &str, data: Bytes) -> Result<()> {
        self.bucket.put(&self.path(name), data.into()).await.map(drop).map_err(failed("write to"))
    }

    async fn replace(
        &self,
        name: &str,
        data: Bytes,
        expected: Option<&str>,
    ) -> Result<Option<Version>> {
        let update = |tag: &str| UpdateVersion { e_tag: Some(tag.to_owned()), version: None };
        let mode = expected.map_or(PutMode::Create, |tag| PutMode::Update(update(tag)));
        match self.bucket.put_opts(&self.path(name), data.into(), mode.into()).await {
            Ok(written) => version(written.e_tag).map(Some),
            Err(S3Error::AlreadyExists { .. } | S3Error::Precondition { .. }) => Ok(None),
            Err(cause) => Err(failed("write to")(cause)),
        }
    }

    async fn get(&self, name: &str) -> Result<Option<Object>> {
        let found = match self.bucket.get(&self.path(name)).await {
            Err(S3Error::NotFound { .. }) => return Ok(None),
            found => found.map_err(failed("read from"))?,
        };
        let version = version(found.meta.e_tag.clone())?;
        Ok(Some(Object { data: found.bytes().await.map_err(failed("read from"))?, version }))
    }

    async fn get_range(&self, name: &str, range: Range<u64>) -> Result<Bytes> {
        let (path, start) = (self.path(name), range.start);
        match self.bucket.get_range(&path, range).await {
            Ok(data) => Ok(data),
            Err(S3Error::NotFound { .. }) => Ok(Bytes::new()),
            // A range past the end has no error of its own.
            Err(cause) => match self.bucket.head(&path).await {
                Ok(object) if object.size <= start => Ok(Bytes::new()),
                _ => Err(failed("read from")(cause)),
            },
        }
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let folder = self.path(folder);
        let start = folder.as_ref().len() + 1;
        let names = self
            .bucket
            .list(Some(&folder))
            .map_ok(|object| object.location.as_ref().get(start..).unwrap_or_default().to_owned());
        names.try_collect().await.map_err(failed("list"))
    }

    async fn delete(&self, name: &str) -> Result<()> {
        match self.bucket.delete(&self.path(name)).await {
            Err(S3Error::NotFound { .. }) => Ok(()),
            done => done.map_err(failed("delete from")),
        }
    }

    async fn clear(&self, folder: &str) -> Result<()> {
        let paths = self.bucket.list(Some(&self.path(folder))).map_ok(|object| object.location);
        let deleted = self.bucket.delete_stream(paths.boxed()).map_ok(drop);
        deleted.try_collect().await.map_err(failed("delete from"))
    }
}

fn version(tag: Option<String>) -> Result<Version> {
    tag.ok_or_else(|| unavailable("use", "it gives objects no ETag"))
}

fn failed(action: &'static str) -> impl Fn(S3Error) -> Error {
    move |cause| match cause {
        // Such an answer can repeat the request, with its session token.
        S3Error::PermissionDenied { .. } | S3Error::Unauthenticated { .. } => {
            unavailable(action, "access is denied; check its credentials and the bucket's policy")
        }
        cause => {
            let text = cause.to_string();
            unavailable(action, text.split("</Message>").next().unwrap_or_default())
        }
    }
}
