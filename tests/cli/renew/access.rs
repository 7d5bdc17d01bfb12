//! The server can read what `renew` leaves, and finds nothing else in its directory.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use rustix::fs::{XattrFlags, getxattr, setxattr};
use tokio::process::Command;

use super::process::write_files;
use super::rig::{FILE_NAMES, Rig};
use crate::support::finish;

#[tokio::test]
async fn the_directory_holds_only_the_three_names_and_one_subdirectory() {
    let rig = Rig::after_first_run().await;
    rig.once(&["--force"]).await.assert_code(0);
    assert_eq!(rig.names_in("out"), [".freshtls", "ca.pem", "cert.pem", "key.pem"]);
}

#[tokio::test]
async fn each_key_has_the_mode_of_the_one_before_it() {
    let rig = Rig::with_plain_files(30).await;
    for mode in [0o640, 0o440] {
        set_mode(&rig, "out/key.pem", mode);
        rig.once(&["--force"]).await.assert_code(0);
        assert_eq!(mode_of(&rig, "out/key.pem"), mode);
    }
}

#[tokio::test]
async fn each_key_has_the_access_list_of_the_one_before_it() {
    let rig = Rig::with_plain_files(30).await;
    // As `setfacl -m u:1234:r` leaves it. The group may not read, though the mode says so.
    let mut acl = 2u32.to_le_bytes().to_vec();
    for (tag, rights, id) in
        [(1u16, 6u16, !0u32), (2, 4, 1234), (4, 0, !0), (16, 4, !0), (32, 0, !0)]
    {
        acl.extend([&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
    }
    let name = "system.posix_acl_access";
    setxattr(rig.path("out/key.pem"), name, &acl, XattrFlags::empty()).unwrap();
    rig.once(&["--force"]).await.assert_code(0);
    let mut found = [0; 100];
    let length = getxattr(rig.path("out/key.pem"), name, &mut found[..]).unwrap();
    assert_eq!(found[..length], acl);
}

#[tokio::test]
async fn a_key_that_only_its_directory_kept_private_does_not_become_public() {
    let rig = Rig::new().await;
    write_files(&rig.path("archive"), &rig.first, rig.vault.root_pem());
    set_mode(&rig, "archive", 0o700);
    set_mode(&rig, "archive/key.pem", 0o644);
    fs::create_dir(rig.path("out")).unwrap();
    for name in FILE_NAMES {
        symlink(rig.path("archive").join(name), rig.path("out").join(name)).unwrap();
    }
    rig.once(&[]).await.assert_code(0);
    assert_eq!(mode_of(&rig, "out/key.pem"), 0o640);
}

#[tokio::test]
async fn each_directory_that_is_made_can_be_entered_whatever_the_umask() {
    let rig = Rig::new().await;
    let renew = rig.bare(&["--once", "--vault-pki", "pki/web", "--common-name", "localhost"]);
    let renew = renew.as_std();
    let mut command = Command::new("/bin/sh");
    command.args(["-c", "umask 027; exec \"$@\" --out new/tls", "sh"]).arg(renew.get_program());
    command.args(renew.get_args()).current_dir(rig.path("")).env_clear();
    command.envs(renew.get_envs().filter_map(|(name, value)| Some((name, value?))));
    finish(&mut command).await.assert_code(0);
    let set = rig.path("new/tls/cert.pem").canonicalize().unwrap();
    let top = rig.path("new").canonicalize().unwrap();
    for directory in set.ancestors().skip(1).take_while(|it| it.starts_with(&top)) {
        assert_eq!(directory.metadata().unwrap().mode() & 0o777, 0o755, "{directory:?}");
    }
}

fn set_mode(rig: &Rig, name: &str, mode: u32) {
    fs::set_permissions(rig.path(name), Permissions::from_mode(mode)).unwrap();
}

fn mode_of(rig: &Rig, name: &str) -> u32 {
    rig.path(name).metadata().unwrap().mode() & 0o777
}
