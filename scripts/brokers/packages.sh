# Installing from conda-forge and Maven, and running Java. Each package manager runs one at a time,
# since its download cache is shared.

conda_install() {
    flock "$root/conda.lock" micromamba create --yes --quiet --prefix "$home" --channel conda-forge "$1"
}

maven_install() {
    flock "$root/maven.lock" mvn --batch-mode --quiet --file "$here/$name/pom.xml" \
        dependency:copy-dependencies -DincludeScope=runtime "-DoutputDirectory=$home/lib"
}

class_archive=SharedArchiveFile

# Runs the server once to save the classes that it loads, which makes later starts cheaper.
archive_classes() {
    local class_archive=ArchiveClassesAtExit
    start "$home/trial"
    end_processes TERM
    cd "$home" || exit
    rm -r trial
}

spawn_java() {
    local tuning=(-Xms64m -Xmx512m -XX:TieredStopAtLevel=1)
    if [[ ${TRIGGERD_BROKERS_FAST:-} == 1 ]]; then tuning=(-Xms1g -Xmx1g); fi
    spawn java "${tuning[@]}" -XX:+UseSerialGC -XX:-UsePerfData -XX:+ExitOnOutOfMemoryError \
        "-XX:$class_archive=$home/classes.jsa" -Djava.net.preferIPv4Stack=true "-Djava.io.tmpdir=$dir" \
        -Dorg.slf4j.simpleLogger.showDateTime=true -cp "$home/lib/*" "$@"
}
