//! A newer format in any store is refused before any store is touched.

use prost::encoding::{decode_varint, encode_varint, uint32};

use super::*;
use crate::{clients::crc32c, configuration::complaint};

fn next_format(file: &Path) {
    let mut bytes = fs::read(file).unwrap();
    if bytes.starts_with(b"triggerd-bodies 1 ") {
        bytes[16] = b'2';
    } else if bytes.starts_with(b"triggerd") {
        bytes[8] += 1;
        let checksum = crc32c(&bytes[..20]);
        bytes[20..24].copy_from_slice(&checksum.to_le_bytes());
    } else if bytes == b"1\n" {
        bytes[0] = b'2';
    } else {
        let mut rest = &bytes[4..];
        let length = decode_varint(&mut rest).unwrap() as usize;
        let (mut fields, mut record) = (rest[..length].to_vec(), Vec::new());
        uint32::encode(3, &2, &mut fields);
        encode_varint(fields.len() as u64, &mut record);
        record.extend(fields);
        bytes = [&crc32c(&record).to_be_bytes()[..], &record].concat();
    }
    fs::write(file, bytes).unwrap();
}

/// Gives the stores something that an ordinary start would mend.
fn leave_chores(dir: &Path) {
    for file in files(dir) {
        let name = file.file_name().unwrap().to_string_lossy().into_owned();
        if name.starts_with("journal-") || name == "reserve" {
            fs::write(file.with_file_name("0.tmp"), "left over").unwrap();
            fs::write(&file, [fs::read(&file).unwrap(), b"torn".into()].concat()).unwrap();
        }
    }
}

fn assert_refused_untouched(server: &Server, yaml: &str, store: &str) {
    fs::write(server.dir.path().join("config.yaml"), yaml).unwrap();
    leave_chores(server.dir.path());
    let read = |file: PathBuf| (fs::read(&file).unwrap(), file);
    let contents = || files(server.dir.path()).into_iter().map(read).collect::<Vec<_>>();
    let (before, said) = (contents(), complaint(server, yaml));
    let advises = said.contains("triggerd that wrote it") || said.contains("run a newer one");
    assert!(said.contains(store) && advises, "{said}");
    assert!(before == contents(), "{store}");
}

#[tokio::test]
async fn a_newer_format_of_any_store_is_refused_and_no_byte_changes() {
    let central = Server::start().await;
    for (store, ending) in [
        ("state", "format"),
        ("broker", ".log"),
        ("broker", ".subscription"),
        ("bodies", "identity"),
        ("source-files", ".1"),
        ("forward-far/broker", ".log"),
        ("forward-far/bodies", "identity"),
    ] {
        let server = fixture::unpacked(&central);
        let all = files(&server.data_dir().join(store));
        next_format(all.iter().rfind(|file| file.to_string_lossy().ends_with(ending)).unwrap());
        let yaml = fs::read_to_string(server.dir.path().join("config.yaml")).unwrap();
        assert_refused_untouched(&server, &yaml, store);
    }
}

#[tokio::test]
async fn so_is_one_in_a_paging_directory_elsewhere() {
    let mut server = Server::unstarted("");
    let paging = server.dir.path().join("paging");
    let settings = format!("paging_directory: '{}'", paging.display());
    let yaml = crate::forward_rig::config("embedded://", &settings);
    fs::write(server.dir.path().join("config.yaml"), &yaml).unwrap();
    server.boot().await;
    server.kill();
    next_format(&ending_in(&paging, "log")[0]);
    assert_refused_untouched(&server, &yaml, "paging/forward-default/broker");
}

#[cfg(feature = "postgres")]
#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn so_is_one_in_postgresql() {
    let database = crate::brokers::broker::Broker::take("postgres").await;
    let (url, schema) = (database.env("URL"), format!("s{}", rand::random::<u64>()));
    let yaml = format!("state: {{url: '{url}', schema: {schema}}}");
    let mut server = Server::with_config(&yaml).await;
    server.create_consumer(consumer("c", "q")).await.unwrap();
    server.kill();
    let (client, connection) = tokio_postgres::connect(url, tokio_postgres::NoTls).await.unwrap();
    tokio::spawn(connection);
    client
        .batch_execute(&format!("UPDATE {schema}.schema_version SET version = 99"))
        .await
        .unwrap();
    assert_refused_untouched(&server, &yaml, "PostgreSQL has version 99");
}
