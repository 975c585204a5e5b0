//! A library that `power.rs` compiles and preloads into a server. It notes what each sync covered.
//!
//! A note is four little-endian `u64`s: the file's inode, the ledger's length when the sync began,
//! the end of the file's last byte that is not zero, and the file's size.

use std::{
    env,
    ffi::{CStr, c_char, c_int, c_void},
    fs::{self, File},
    io::Write,
    os::unix::fs::{FileExt, MetadataExt},
    sync::{LazyLock, Mutex},
};

const RTLD_NEXT: *mut c_void = -1isize as _;
static ZEROS: [u8; 16 << 10] = [0; _];
static LEDGER: LazyLock<Mutex<File>> = LazyLock::new(|| {
    let path = env::var_os("SYNC_LEDGER").unwrap();
    Mutex::new(File::options().create(true).append(true).open(path).unwrap())
});

unsafe extern "C" {
    fn dlsym(handle: *mut c_void, name: *const c_char) -> Option<extern "C" fn(c_int) -> c_int>;
}

#[unsafe(no_mangle)]
extern "C" fn fsync(fd: c_int) -> c_int {
    sync(c"fsync", fd)
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(fd: c_int) -> c_int {
    sync(c"fdatasync", fd)
}

fn sync(name: &CStr, fd: c_int) -> c_int {
    let path = format!("/proc/self/fd/{fd}");
    if let Some(skipped) = env::var_os("SYNC_SKIPS_EXTENSION")
        && fs::read_link(&path).unwrap().extension() == Some(&skipped)
    {
        return 0;
    }
    let note = measure(&File::open(path).unwrap());
    // SAFETY: both of the C library's functions have the type that `dlsym` is declared to return.
    let result = unsafe { dlsym(RTLD_NEXT, name.as_ptr()) }.unwrap()(fd);
    if let (0, Some(note)) = (result, note) {
        LEDGER.lock().unwrap().write_all(note.map(u64::to_le_bytes).as_flattened()).unwrap();
    }
    result
}

fn measure(file: &File) -> Option<[u64; 4]> {
    // Held to the end, so that a later position means a later look.
    let ledger = LEDGER.lock().unwrap();
    let found = file.metadata().ok().filter(|found| found.is_file())?;
    Some([found.ino(), ledger.metadata().unwrap().len(), written(file, found.len()), found.len()])
}

fn written(file: &File, mut end: u64) -> u64 {
    let mut block = ZEROS;
    while end > 0 {
        let start = end.saturating_sub(block.len() as u64);
        let length = file.read_at(&mut block[..(end - start) as usize], start).unwrap();
        if block[..length] != ZEROS[..length] {
            return start + block[..length].iter().rposition(|byte| *byte != 0).unwrap() as u64 + 1;
        }
        end = start;
    }
    0
}
