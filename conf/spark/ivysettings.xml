<!--
  Maven Central alone: Spark's default adds a second repository, and prints pages of errors where
  that is out of reach. The GCS connector works only as its shaded jar, which Spark's package
  coordinates cannot name, so it has a resolver and a cache of its own.
-->
<ivysettings>
  <settings defaultResolver="central"/>
  <caches>
    <cache name="shaded" basedir="${user.home}/.ivy2.5.2/headrace-shaded"/>
  </caches>
  <resolvers>
    <ibiblio name="central" m2compatible="true"/>
    <ibiblio name="shaded" m2compatible="true" usepoms="false" cache="shaded"
             pattern="[organisation]/[module]/[revision]/[artifact]-[revision]-shaded.[ext]"/>
  </resolvers>
  <modules>
    <module organisation="com.google.cloud.bigdataoss" name="gcs-connector" resolver="shaded"/>
  </modules>
</ivysettings>
