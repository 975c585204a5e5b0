//! `triggerd send`.

mod headers;
mod input;
mod journal;
mod lines;
mod upload;
mod whole;

use std::{ffi::OsString, os::unix::ffi::OsStrExt, path::PathBuf};

use bytes::Bytes;

pub use self::whole::Whole;
use self::{headers::Headers, input::Input};
use super::{
    client::{Client, RetryArgs},
    document::line_of,
    failure::{Failure, Result},
    format::{Format, Output},
    terminal::{escape, print},
};
use crate::{
    message::{Destination, Message},
    proto::SendRequest,
    transport::Target,
};

#[derive(clap::Args)]
pub struct Args {
    /// orders, queue://orders or topic://prices
    destination: Destination,
    /// Each file is one message; standard input if there is none, or for -
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Send this text instead of a file
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    #[arg(conflicts_with_all = ["files", "lines", "live", "upload_id"])]
    body: Option<OsString>,
    /// Send each line as a message
    #[arg(long, conflicts_with_all = ["live", "upload_id", "id"])]
    lines: bool,
    /// Let receivers read the message while it is being sent
    #[arg(long)]
    live: bool,
    /// Name the upload: repeating the command then resumes it, and never sends a second message
    #[arg(long, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    upload_id: Option<String>,
    /// The connection to send on
    #[arg(long, default_value = "default", value_name = "NAME")]
    connection: String,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    retry: RetryArgs,
    #[command(flatten)]
    headers: Headers,
}

pub async fn run(target: &Target, mut args: Args) -> Result<()> {
    if args.files.len() > 1 && (args.upload_id.is_some() || args.headers.id.is_some()) {
        return Err(Failure::Usage("--id and --upload-id name one message; give one file".into()));
    }
    if args.files.is_empty() {
        args.files.push(input::STDIN.into());
    }
    // A mistyped name should not leave half of the files sent.
    args.files.iter().try_for_each(|path| Input::check(path))?;
    let client = Client::connect(target).await?;
    if let Some(text) = &args.body {
        return send_whole(&client, &args, Bytes::copy_from_slice(text.as_bytes())).await;
    }
    for path in &args.files {
        let mut input = Input::open(path).await?;
        let must_stream = args.live || args.upload_id.is_some();
        if args.lines {
            lines::send(&client, &args, input).await?;
        } else if !must_stream && let Some(body) = input.whole_if_small().await? {
            send_whole(&client, &args, body).await?;
        } else {
            upload::send(&client, &args, input).await?;
        }
    }
    Ok(())
}

async fn send_whole(client: &Client, args: &Args, body: Bytes) -> Result<()> {
    let request = SendRequest {
        connection: args.connection.clone(),
        destination: args.destination.to_string(),
        messages: vec![Message { body, ..args.headers.message() }],
    };
    let mut retry = client.retry(args.retry.retry_for);
    loop {
        match client.producer().send(request.clone()).await {
            Ok(response) => return print_ids(args, &response.get_ref().message_ids),
            Err(status) => retry.after(status.into()).await?,
        }
    }
}

fn print_ids(args: &Args, ids: &[String]) -> Result<()> {
    let line = |id: &String| match args.output.format {
        Format::Text => Ok(escape(id) + "\n"),
        Format::Json => line_of(&serde_json::json!({"message_id": id})),
    };
    print(ids.iter().map(line).collect::<Result<String>>()?)
}
